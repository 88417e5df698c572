import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.decomposition import PCA
from typer.testing import CliRunner

from vlbench import ConfigError, DatasetError, OutputError, Runtime
from vlbench_berthop import kernels
from vlbench_berthop.__main__ import app
from vlbench_berthop.heatmaps import channel_maps, draw_channels
from vlbench_berthop.pca import fit_channel_pcas
from vlbench_berthop.pixelhop import PixelHop
from vlbench_berthop.saab import apply_tree, fit_tree

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "reference"
REFERENCE = np.load(REFERENCE_DIRECTORY / "pixelhop.expected.npz")
TRAIN_IMAGES = REFERENCE["train_images"]
TEST_IMAGES = REFERENCE["test_images"]
IMAGE_PATH = REFERENCE_DIRECTORY / "images" / "small_151x200.png"


def apply_mean_pooling(maps):
    channel_count, height, width = maps.shape
    cropped = maps[:, : height // 2 * 2, : width // 2 * 2]
    return cropped.reshape(channel_count, height // 2, 2, width // 2, 2).mean(axis=(2, 4))


def compute_pca_scores(samples, max_components):
    def iter_batches():
        return ([batch[None].copy()] for batch in np.array_split(samples, 3))

    (pca,) = fit_channel_pcas(iter_batches, max_components)
    return pca.transform(samples[None])[:, 0]


def encode_test_images(thread_count=1, **parameters):
    """Fit one backbone and restore another, and return its features and its channel count."""
    backbone = PixelHop(**parameters)
    restored_backbone = PixelHop(**parameters)
    backbone.runtime = restored_backbone.runtime = Runtime(threads=thread_count)
    state = backbone.fit([backbone.prepare(Image.fromarray(pixels)) for pixels in TRAIN_IMAGES])
    restored_backbone.restore(state)
    test_images = [restored_backbone.prepare(Image.fromarray(pixels)) for pixels in TEST_IMAGES]
    channel_count = sum(len(state[f"parents{level_index}"]) for level_index in range(3))
    return restored_backbone.encode_images(test_images, tokens=True), channel_count


def invoke_command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_fit_tree_matches_reference_implementation(monkeypatch, pooling):
    """The mean-pooled values come from the unmodified reference, with arbitrary kernel signs."""
    if pooling == "mean":
        monkeypatch.setattr(kernels, "apply_max_pooling", apply_mean_pooling)
    levels = fit_tree(TRAIN_IMAGES, depth=3, threshold=float(REFERENCE["threshold"]))
    assert [len(level.parents) for level in levels] == REFERENCE[f"{pooling}_channels"].tolist()
    np.testing.assert_allclose(levels[0].kernels[1:], REFERENCE["level1_ac_kernels"], atol=1e-4)
    for index, (level, stride) in enumerate(zip(levels, (8, 4, 2), strict=True)):
        prefix = f"{pooling}_level{index + 1}_"
        responses = np.stack(
            [level.transform(apply_tree(levels, image)[index]) for image in TEST_IMAGES]
        )
        responses = responses.transpose(0, 2, 3, 1).astype(float)
        channel_stds = responses.std(axis=(0, 1, 2))
        assert responses.shape == tuple(REFERENCE[prefix + "shape"])
        assert level.parents.tolist() == REFERENCE[prefix + "parent"].tolist()
        np.testing.assert_allclose(level.energies, REFERENCE[prefix + "energy"], rtol=1e-4)
        np.testing.assert_allclose(channel_stds, REFERENCE[prefix + "std"], rtol=1e-3)
        z_scores = (responses - responses.mean(axis=(0, 1, 2))) / channel_stds
        z_scores = z_scores[:, ::stride, ::stride]
        if pooling == "max":
            np.testing.assert_allclose(z_scores, REFERENCE[prefix + "z"], atol=2e-3)
        else:
            np.testing.assert_allclose(abs(z_scores), REFERENCE[prefix + "abs_z"], atol=2e-3)


def test_ac_channels_have_zero_mean_on_training_images():
    (level,) = fit_tree(TRAIN_IMAGES, depth=1, threshold=5e-4)
    responses = np.stack([level.transform(apply_tree([], image)[0]) for image in TRAIN_IMAGES])
    np.testing.assert_allclose(responses[:, 1:].mean(axis=(0, 2, 3), dtype=float), 0, atol=1e-6)


def test_pca_matches_scikit_learn():
    rng = np.random.default_rng(0)
    samples = np.float32(5 + rng.normal(size=(200, 120)) / np.arange(1, 121))
    expected = PCA(10, svd_solver="full").fit_transform(samples.astype(float))
    np.testing.assert_allclose(compute_pca_scores(samples, 10), expected, atol=2e-3)


def test_pca_explains_near_optimal_variance_of_white_noise():
    samples = np.random.default_rng(0).normal(size=(300, 200)).astype(np.float32)
    optimal_variance = PCA(40, svd_solver="full").fit_transform(samples).var(axis=0).sum()
    assert compute_pca_scores(samples, 40).var(axis=0).sum() > 0.97 * optimal_variance


def test_pca_zeroes_components_beyond_data_rank():
    unique_samples = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    scores = compute_pca_scores(np.tile(unique_samples, (3, 1)), 20)
    assert scores.any(axis=0).tolist() == [True] * 2 + [False] * 6


def test_tokens_contain_zero_padded_components_of_all_channels():
    features, channel_count = encode_test_images(size=54, threshold=5e-4, vectors=3, width=256)
    assert features["tokens"].shape == (4, 3, 256)
    assert features["tokens"].dtype == features["pooled"].dtype == np.float32
    component_count = 768 // channel_count
    scores, padding = np.hsplit(
        features["tokens"].reshape(4, -1), [channel_count * component_count]
    )
    assert scores.all()
    assert not padding.any()
    leading_scores = scores.reshape(4, channel_count, component_count)[..., : 256 // channel_count]
    assert np.array_equal(features["pooled"], leading_scores.reshape(4, -1))


def test_training_set_size_limits_token_count():
    features, channel_count = encode_test_images(size=54, width=512)
    token_count = math.ceil(channel_count * (len(TRAIN_IMAGES) - 1) / 512)
    assert features["tokens"].shape == (4, token_count, 512)


def test_tokens_are_independent_of_thread_count():
    serial_features, _ = encode_test_images(thread_count=1, size=54, width=512)
    parallel_features, _ = encode_test_images(thread_count=2, size=54, width=512)
    np.testing.assert_allclose(serial_features["tokens"], parallel_features["tokens"], atol=1e-3)


@pytest.mark.parametrize(
    ("parameters", "images", "error_type", "message_pattern"),
    [
        ({}, TRAIN_IMAGES[:1], DatasetError, "got 1"),
        ({}, np.full((3, 30, 30), 77, np.uint8), ConfigError, "threshold=5e-05.*blank"),
        ({"vectors": 1, "width": 8}, TRAIN_IMAGES, ConfigError, "vectors.* 8 "),
        ({"size": 21}, TRAIN_IMAGES, ConfigError, "size.* 22 .*got 21"),
    ],
)
def test_pixelhop_rejects_invalid_inputs(parameters, images, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        PixelHop(**parameters).fit(list(images))


def test_first_channel_map_is_scaled_local_mean():
    feature_maps, energies = channel_maps(IMAGE_PATH, level=1)
    pixels = PixelHop().prepare(Image.open(IMAGE_PATH)) / 255
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3))
    np.testing.assert_allclose(feature_maps[0], windows.sum(axis=(2, 3)) / 3, atol=1e-5)
    assert energies.argmax() == 0


def test_command_writes_figure_and_never_overwrites_its_input(tmp_path):
    image_paths = sorted((REFERENCE_DIRECTORY / "images").iterdir())
    output_path = tmp_path / "maps.png"
    assert invoke_command(*image_paths, "--out", output_path, "--top", 3).exit_code == 0
    with Image.open(output_path) as figure:
        assert len(figure.getcolors(1 << 20)) > 300
    result = invoke_command(output_path, "--out", output_path)
    assert result.exit_code == 2
    assert "input image" in result.output


def test_command_rejects_level_out_of_range(tmp_path):
    result = invoke_command(IMAGE_PATH, "--level", 4, "--out", tmp_path / "maps.png")
    assert result.exit_code == 2
    assert "level" in result.output
    assert "got 4" in result.output


def test_draw_channels_does_not_overwrite_modified_figure(tmp_path):
    output_path = tmp_path / "maps.png"
    draw_channels(IMAGE_PATH, output_path, level=1, top=1)
    Image.new("L", (8, 8)).save(output_path)
    with pytest.raises(OutputError, match=r"maps\.png"):
        draw_channels(IMAGE_PATH, output_path)
    with Image.open(output_path) as image:
        assert image.size == (8, 8)
