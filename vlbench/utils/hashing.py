"""Content hashes, from which all cache keys and result keys are derived."""

import hashlib
import json
import time
from pathlib import Path

from vlbench.utils.cache_paths import cache_folder, read_cache_entry, write_cache_entry

# Below this size, hashing a file is as fast as reading its cached hash.
_MIN_CACHED_FILE_BYTES = 4 << 20
# Some file systems have a timestamp resolution of two seconds, so a more recently modified file
# could change again without a change in its timestamps.
_MIN_FILE_AGE_NS = 2_000_000_000


def hash_values(*values: object) -> str:
    """Compute the SHA-256 hex digest of JSON-serializable `values`, ignoring key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Compute the SHA-256 hex digest of the file at `path`, without using the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_stat_signature(path: Path) -> str | None:
    """Return a hash of the metadata of `path` that changes whenever the file is modified.

    The hash includes the inode change time, which copy tools cannot preserve.

    Returns:
        The hash, or None if the file changed too recently for its timestamps to be reliable.
    """
    stat = path.stat()
    if time.time_ns() - stat.st_ctime_ns < _MIN_FILE_AGE_NS:
        return None
    return hash_values(
        str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


def path_digest(path: Path) -> str:
    """Compute a content hash of a file or directory that does not depend on its location.

    The hashes of large files are cached until the file is modified.

    Args:
        path: A file, or a directory. The hash of a directory covers the names and contents of its
            entries, recursively, except those whose name starts with a dot.

    Returns:
        A SHA-256 hex digest.

    Raises:
        OSError: If a file is missing or unreadable.
        OutputError: If the cache is not writable.
    """
    if path.is_dir():
        children = (child for child in path.iterdir() if not child.name.startswith("."))
        return hash_values({child.name: path_digest(child) for child in children})
    if path.stat().st_size < _MIN_CACHED_FILE_BYTES:
        return hash_file(path)
    stat_signature = get_stat_signature(path)
    if stat_signature is None:
        return hash_file(path)
    cache_path = cache_folder("digests", stat_signature)
    if cached_hash := read_cache_entry(cache_path):
        return cached_hash.decode()
    file_hash = hash_file(path)
    write_cache_entry(cache_path, file_hash.encode())
    return file_hash
