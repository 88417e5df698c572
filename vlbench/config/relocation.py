"""Paths in stored configurations, and their recovery after the output directory has moved."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlbench.analysis.aggregation.loader import RUN_MANIFEST_NAME

ORIGIN_FILENAME = ".origin"
"""The file in `local/` with the absolute path at which the benchmark file was last generated."""

_PARAMETER_PREFIX = re.compile(r"([:,]\s*[A-Za-z_][\w-]*\s*=)")


def format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with a separator that marks it as a path."""
    path, directory = path.resolve(), directory.resolve()
    if path.anchor != directory.anchor:
        return str(path)
    relative_path = Path(os.path.relpath(path, directory)).as_posix()
    return relative_path if "/" in relative_path else f"./{relative_path}"


def relocate_config(values: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """Correct the relative paths of a generated benchmark file whose directory has moved.

    Args:
        values: The content of the file.
        config_path: The current path of the file.

    Returns:
        `values`, in which every path to a file that did not move with the directory is updated.
    """
    directory = config_path.parent.resolve()
    try:
        origin = Path(os.fsdecode((directory / "local" / ORIGIN_FILENAME).read_bytes()))
    except OSError:
        return values
    if origin.name != config_path.name or origin.parent == directory:
        return values

    def relocate_path(text: str) -> str:
        original_path = Path(os.path.normpath(origin.parent / text))
        if not text.startswith("../") or not original_path.exists():
            return text
        if origin.exists() and (directory / text).exists():
            return text  # The directory was copied together with its data.
        return format_relative_path(original_path, directory)

    return {key: _map_paths(value, relocate_path) for key, value in values.items()}


def relocate_component(config_string: str, classifier_directory: Path) -> str:
    """Correct the absolute paths of a classifier's component after its leaderboard has moved.

    Args:
        config_string: The saved `NAME:key=value`. Its paths may pass through the leaderboard's
            former directory, as in `/old/board/../weights.pt` or `/old/board/local/inputs/a.npz`.
        classifier_directory: The current directory of the classifier.

    Returns:
        `config_string`, with each missing path replaced if its file can be found.
    """
    leaderboard_directories = [
        parent
        for parent in classifier_directory.resolve().parents
        if (parent / RUN_MANIFEST_NAME).exists()
    ]

    def relocate_path(text: str) -> str:
        if not Path(text).is_absolute() or Path(text).exists():
            return text
        parts = Path(text).parts
        # Any prefix of the path may be the former directory.
        candidates = [
            os.path.normpath(directory.joinpath(*parts[prefix_length:]))
            for directory in leaderboard_directories
            for prefix_length in range(1, len(parts))
        ]
        return next(filter(os.path.exists, [os.path.normpath(text), *candidates]), text)

    return _replace_paths(config_string, relocate_path)


def _map_paths(value: Any, relocate_path: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_paths(item, relocate_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_paths(item, relocate_path) for item in value]
    return _replace_paths(value, relocate_path) if isinstance(value, str) else value


def _replace_paths(config_string: str, relocate_path: Callable[[str], str]) -> str:
    """Apply `relocate_path` to the name and to each parameter value of `config_string`."""
    segments = _PARAMETER_PREFIX.split(config_string)
    for index in range(0, len(segments), 2):
        text = segments[index]
        segments[index] = relocate_path(text)
        if segments[index] == text:  # A comma is either part of one path or a list separator.
            segments[index] = ",".join(map(relocate_path, text.split(",")))
    return "".join(segments)
