"""The location of the cache, and its checksummed entries."""

import hashlib
import os
from pathlib import Path

import platformdirs

from vlbench.errors import OutputError
from vlbench.utils.atomic_io import find_write_error, write_bytes

_CHECKSUM_BYTES = 32


def cache_folder(*parts: str) -> Path:
    """Return a path in the cache directory, without creating it.

    The cache directory is `VLBENCH_CACHE` if that environment variable is set, and otherwise the
    platform's user cache directory.

    Args:
        *parts: Path components to append to the cache directory.

    Returns:
        The joined path, with `~` expanded.
    """
    cache_root = os.environ.get("VLBENCH_CACHE") or platformdirs.user_cache_dir("vlbench")
    return Path(cache_root, *parts).expanduser()


def check_cache_writable() -> None:
    """Raise `OutputError` if the cache is not writable. Call it before a long computation."""
    for directory in (cache_folder(), cache_folder("digests"), cache_folder("features")):
        if write_error := find_write_error(directory):
            raise OutputError(
                f"Cannot write to the cache directory {directory}: {write_error}. Set "
                "VLBENCH_CACHE to a writable directory."
            )


def write_cache_entry(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, prefixed with its SHA-256 checksum."""
    write_bytes(path, hashlib.sha256(content).digest() + content)


def read_cache_entry(path: Path) -> bytes | None:
    """Return what `write_cache_entry` stored at `path`, or None if absent or corrupt."""
    try:
        entry_bytes = path.read_bytes()
    except OSError:
        return None
    checksum = entry_bytes[:_CHECKSUM_BYTES]
    content = entry_bytes[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None
