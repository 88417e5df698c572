"""Heatmaps of PixelHop++ channels, as in Figure 8 of the BERTHop paper."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from vlbench import ConfigError, Floats, OutputError, claim, read_image

from .pixelhop import PixelHop
from .saab import apply_tree, fit_tree

_COLUMN_COUNT = 4
_FIGURE_SUFFIXES = (".png", ".jpg", ".pdf", ".svg")


def channel_maps(
    image: str | Path,
    fit_on: Sequence[str | Path] = (),
    *,
    level: int = 3,
    backbone: PixelHop | None = None,
) -> tuple[Floats, Floats]:
    """Compute the feature maps of `image` at one level of a PixelHop++ tree, before pooling.

    Args:
        image: Path of the image to transform.
        fit_on: Paths of the training images for the Saab kernels. Defaults to `image`.
        level: Level of the tree, starting at 1.
        backbone: Source of the image size, depth and energy threshold. Defaults to `PixelHop()`.

    Returns:
        The feature maps, with shape (channels, H, W), and their energies, with shape (channels,).

    Raises:
        ConfigError: If `level` is out of range, or none of its channels reaches the threshold.
        DatasetError: If an image cannot be read.
    """
    backbone = backbone or PixelHop()
    if not 1 <= level <= backbone.levels:
        raise ConfigError(f"level must be between 1 and {backbone.levels}, got {level}.")
    pixels = backbone.prepare(read_image(Path(image)))
    train_images = [backbone.prepare(read_image(Path(path))) for path in fit_on]
    levels = fit_tree(train_images or [pixels], level, backbone.threshold)
    if len(levels) < level:
        raise ConfigError(
            f"No channel at level={level} reaches the energy threshold={backbone.threshold:g}. "
            "Expected at least one channel. Decrease 'level' or 'threshold'."
        )
    *parent_levels, last_level = levels
    input_maps = apply_tree(parent_levels, pixels)[-1]
    return last_level.transform(input_maps), last_level.energies


def draw_channels(
    image: str | Path,
    out: str | Path,
    fit_on: Sequence[str | Path] = (),
    *,
    level: int = 3,
    top: int = 11,
    backbone: PixelHop | None = None,
) -> None:
    """Save a figure of `image` and the heatmaps of its highest-energy channels.

    Brighter colors indicate higher filter responses.

    Args:
        image: Path of the image to transform.
        out: Path of the figure: a PNG, JPG, PDF or SVG file.
        fit_on: Paths of the training images for the Saab kernels. Defaults to `image`.
        level: Level of the tree, starting at 1.
        top: Maximum number of channels to plot.
        backbone: Source of the image size, depth and energy threshold. Defaults to `PixelHop()`.

    Raises:
        ConfigError: If `level`, `top` or the suffix of `out` is invalid.
        DatasetError: If an image cannot be read.
        OutputError: If `out` is not writable, or is an input image or another file of the user.
    """
    output_path = Path(out)
    if output_path.suffix.lower() not in _FIGURE_SUFFIXES:
        raise ConfigError(
            f"Unsupported figure format for out={output_path}: expected one of the suffixes "
            f"{', '.join(_FIGURE_SUFFIXES)}."
        )
    if output_path.resolve() in {Path(path).resolve() for path in (image, *fit_on)}:
        raise OutputError(f"out={output_path} is also an input image. Use a different output path.")
    if top < 1:
        raise ConfigError(f"top must be at least 1, got {top}.")
    output = claim(output_path)
    feature_maps, energies = channel_maps(image, fit_on, level=level, backbone=backbone)
    top_channels = np.argsort(-energies, kind="stable")[:top]

    row_count = len(top_channels) // _COLUMN_COUNT + 1
    figure = Figure(figsize=(2.6 * _COLUMN_COUNT, 2.8 * row_count), layout="constrained")
    image_axes, *channel_axes = figure.subplots(row_count, _COLUMN_COUNT, squeeze=False).flat
    for axes in figure.axes:
        axes.set_axis_off()
    image_axes.imshow(read_image(Path(image)).convert("L"), cmap="gray", extent=(0, 1, 0, 1))
    image_axes.set_title("Image", fontsize=9)
    for axes, channel in zip(channel_axes, top_channels, strict=False):
        # Outliers at the image border and at burned-in text would dominate the color scale.
        min_value, max_value = np.percentile(feature_maps[channel], (1, 99))
        axes.imshow(feature_maps[channel], cmap="inferno", vmin=min_value, vmax=max_value)
        axes.set_title(f"Channel {channel}, energy {energies[channel]:.2g}", fontsize=9)
    with output.writing() as temporary_path:
        figure.savefig(temporary_path, format=output_path.suffix[1:].lower(), dpi=120)
