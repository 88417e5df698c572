"""Disk usage and pruning of the cache directory."""

import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlbench.errors import ConfigError, OutputError, suggest_closest_name
from vlbench.io.remote.downloads import is_extraction_complete
from vlbench.utils.atomic_io import PARTIAL_SUFFIX, TEMPORARY_FILENAME
from vlbench.utils.cache_paths import cache_folder, read_cache_entry
from vlbench.utils.output_checksums import ChecksumStore

PRUNABLE_PARTS = (
    "features",
    "digests",
    "scores",
    "models",
    "downloads",
    "unpacked",
    "sheets",
    "work",
    "jobs",
)
"""The cache subdirectories that `prune_cache` accepts. Others may contain users' own weights."""

_SECONDS_PER_DAY = 86_400
_KEY_PATTERN = "[0-9a-f]{64}"
_SHORT_KEY_PATTERN = "[0-9a-f]{16}"
_CHECKSUMMED_PATH = re.compile(
    rf"(digests|scores|models)/{_KEY_PATTERN}|features/{_KEY_PATTERN}/[^/]+"
)
"""Relative paths of the files of `write_cache_entry`, which start with their own checksum."""
_GENERATED_PATH = re.compile(
    rf"""features/{_KEY_PATTERN}/[^/]+/{_KEY_PATTERN}\.npy
    | work/{_KEY_PATTERN}/.+
    | downloads/{_SHORT_KEY_PATTERN}/\.({_KEY_PATTERN}\.checked|[^/]+{re.escape(PARTIAL_SUFFIX)}/.+)
    | unpacked/{_SHORT_KEY_PATTERN}/(listing|\.files{re.escape(PARTIAL_SUFFIX)}/.+)
    | sheets/[0-9a-f]{{12}}\.png
    | jobs/[0-9a-f]{{12}}/(.+/)?[^/]+_(log\.out|log\.err|submitted\.pkl|result\.pkl|submission\.sh)
    """,
    re.VERBOSE,
)
"""Relative paths that only vlbench generates."""


@dataclass(frozen=True)
class CacheEntry:
    """The disk usage of one backbone's features, or of one other subdirectory of the cache."""

    part: str
    """The name of the cache's top-level subdirectory, such as "features" or "downloads"."""
    label: str
    """The backbone's label if `part` is "features", and otherwise an empty string."""
    path: Path
    """The directory that contains the files."""
    bytes: int
    """The total size of the files, in bytes."""
    idle_days: float
    """The number of days since the entry was last written or, for features, last used."""


def cache_usage() -> list[CacheEntry]:
    """Measure the disk usage of the cache.

    Returns:
        One entry for the features of each backbone, and one for each other subdirectory.
    """
    return [
        _build_cache_entry(directory, _list_regular_files(directory))
        for directory in _list_entry_directories()
    ]


def prune_cache(parts: Iterable[str] = ("features",), older_than: float = 30) -> list[CacheEntry]:
    """Delete cache entries that have not been used recently.

    Only files that vlbench can verify that it wrote are deleted, and symbolic links never are.
    Temporary files of interrupted runs are also deleted once they are a day old.

    Args:
        parts: The subdirectories to prune: "features" (image and prompt features), "digests"
            (hashes and metadata of unchanged files), "scores" (statistics of result files),
            "models" (the commit of each hub model in use), "downloads" (downloaded archives),
            "unpacked" (extracted archives), "sheets" (contact sheets of `inspect`), "work"
            (checkpoints of unfinished training) or "jobs" (logs of cluster jobs).
        older_than: The minimum number of days for which an entry has been idle. 0 selects all.

    Returns:
        The deleted entries.

    Raises:
        ConfigError: If `parts` contains any other name.
        OutputError: If a file cannot be deleted.
    """
    requested_parts = {parts} if isinstance(parts, str) else set(parts)
    for part_name in sorted(requested_parts):
        if part_name not in PRUNABLE_PARTS:
            raise ConfigError(
                f"'{part_name}' is not a prunable cache subdirectory. "
                f"{suggest_closest_name(part_name, PRUNABLE_PARTS)}"
            )
    pruned_entries = []
    for directory in _list_entry_directories():
        part_name = _get_part_name(directory)
        if part_name not in PRUNABLE_PARTS:
            continue
        file_paths = _list_regular_files(directory)
        paths_to_delete = list(filter(_is_stale_temporary_file, file_paths))
        if part_name in requested_parts and (generated_paths := _filter_generated(file_paths)):
            entry = _build_cache_entry(directory, generated_paths)
            if entry.idle_days >= older_than:
                pruned_entries.append(entry)
                paths_to_delete += generated_paths
        _delete_files(paths_to_delete)
    return pruned_entries


def _list_entry_directories() -> list[Path]:
    """Return the cache's top-level subdirectories, with "features" replaced by its children."""
    excluded_names = ("features", "locks", "receipts")
    directories = [path for path in cache_folder().glob("*/") if path.name not in excluded_names]
    feature_directories = [
        path for path in cache_folder("features").glob("*/") if not path.is_symlink()
    ]
    return sorted(directories) + sorted(feature_directories)


def _get_part_name(path: Path) -> str:
    return path.relative_to(cache_folder()).parts[0]


def _list_regular_files(directory: Path) -> list[Path]:
    """Return the regular files below `directory`, without following or listing symbolic links."""
    paths = (
        Path(parent, filename)
        for parent, _, filenames in os.walk(directory)
        for filename in filenames
    )
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _filter_generated(file_paths: Sequence[Path]) -> list[Path]:
    """Return the `file_paths` that vlbench can verify that it wrote."""
    cache_directory = cache_folder()
    extraction_directories = {
        path.with_name("files") for path in file_paths if path.match("unpacked/*/listing")
    }
    complete_extractions = set(filter(is_extraction_complete, extraction_directories))

    def is_generated(path: Path) -> bool:
        relative_path = path.relative_to(cache_directory).as_posix()
        if _CHECKSUMMED_PATH.fullmatch(relative_path):
            return read_cache_entry(path) is not None
        return (
            _GENERATED_PATH.fullmatch(relative_path) is not None
            or not complete_extractions.isdisjoint(path.parents)
            or ChecksumStore(path.parent).is_unmodified(path)
        )

    generated_paths = list(filter(is_generated, file_paths))
    return generated_paths + [
        entry_path
        for path in generated_paths
        if _get_part_name(path) == "downloads"
        for entry_path in ChecksumStore(path.parent).list_entries(path)
    ]


def _is_stale_temporary_file(path: Path) -> bool:
    if not TEMPORARY_FILENAME.fullmatch(path.name):
        return False
    return path.stat().st_mtime < time.time() - _SECONDS_PER_DAY


def _delete_files(file_paths: Sequence[Path]) -> None:
    """Delete `file_paths`, and the cache subdirectories that become empty as a result."""
    try:
        for path in file_paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot delete {error.filename}: {error.strerror}. Run `vlbench cache prune` as the "
            "user who owns the cache."
        ) from error
    cache_directory = cache_folder()
    relative_directories = {
        parent for path in file_paths for parent in path.relative_to(cache_directory).parents[:-1]
    }
    for relative_directory in sorted(relative_directories, reverse=True):
        with suppress(OSError):  # Raised for a directory that is not empty.
            (cache_directory / relative_directory).rmdir()


def _build_cache_entry(directory: Path, file_paths: Sequence[Path]) -> CacheEntry:
    file_stats = [path.stat() for path in file_paths]
    last_modified = max(stat.st_mtime for stat in [directory.stat(), *file_stats])
    return CacheEntry(
        part=_get_part_name(directory),
        label=(read_cache_entry(directory / "label") or b"").decode(),
        path=directory,
        bytes=sum(stat.st_size for stat in file_stats),
        idle_days=max(0, time.time() - last_modified) / _SECONDS_PER_DAY,
    )
