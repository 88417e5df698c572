"""Atomic file writes, and text reads with user-facing errors."""

import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vlbench.errors import DatasetError, OutputError, VlbenchError

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
TEMPORARY_FILENAME = re.compile(rf"\.[0-9a-f]{{32}}(\.lock)?{re.escape(PARTIAL_SUFFIX)}")
"""The names of the temporary files of `atomic_write`, and of their lock files."""

_LOCK_SUFFIX = f".lock{PARTIAL_SUFFIX}"
_MAX_WRITE_SECONDS = 86_400

_cleaned_directories: set[Path] = set()


def find_write_error(directory: Path) -> str | None:
    """Return the OS error that prevents creating a file in `directory`, or None if it is writable.

    If `directory` does not exist, its nearest existing ancestor is tested.
    """
    try:
        ancestors = (directory, *directory.absolute().parents)
        existing_ancestor = next(path for path in ancestors if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the `with` block succeeds.

    A process's first write to a directory deletes the temporary files that killed processes left.

    Args:
        path: The destination file. Missing parent directories are created.

    Yields:
        A path in the same directory, at which the caller must create the file.

    Raises:
        OutputError: If an `OSError` occurs in the block, or while replacing `path`.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent not in _cleaned_directories:
            _cleaned_directories.add(path.parent)
            delete_abandoned_files(path.parent)
        with _lock_temporary_file(temporary_path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. Free disk space or choose another "
            "directory (--out, VLBENCH_CACHE), then run the command again to resume."
        ) from error


def delete_abandoned_files(directory: Path) -> None:
    """Delete the temporary files in `directory` that no running process is writing."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        # Another process may delete the file first, or own it.
        with suppress(OSError):
            if TEMPORARY_FILENAME.fullmatch(path.name) and _is_abandoned(path):
                path.unlink()
                path.with_suffix(_LOCK_SUFFIX).unlink(missing_ok=True)


@contextmanager
def _lock_temporary_file(temporary_path: Path) -> Iterator[None]:
    """Mark `temporary_path` as in use during the `with` block, and delete it afterward.

    The operating system releases the lock if the process is killed. The lock is on a separate
    file, because an SMB lock would block the writes.
    """
    lock_path = temporary_path.with_suffix(_LOCK_SUFFIX)
    try:
        with lock_path.open("wb") as lock_file:
            _try_lock(lock_file)
            yield
    finally:
        temporary_path.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)


def _try_lock(file: BinaryIO) -> bool:
    """Lock `file`. Return False if it is already locked, or its file system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _is_abandoned(path: Path) -> bool:
    if path.stat().st_mtime < time.time() - _MAX_WRITE_SECONDS:
        return True
    if path.name.endswith(_LOCK_SUFFIX):  # Its writer may be about to lock it.
        return False
    try:
        with path.with_suffix(_LOCK_SUFFIX).open("rb+") as lock_file:
            return _try_lock(lock_file)
    except FileNotFoundError:
        return True


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def read_text(path: Path, error_type: type[VlbenchError] = DatasetError) -> str:
    """Read the UTF-8 file `path`, and strip its byte order mark.

    Raises:
        VlbenchError: An instance of `error_type`, if the file is unreadable or is not UTF-8.
    """
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise error_type(
            f"{path} is not UTF-8 text: {error.reason} at byte {error.start}. Save it with UTF-8 "
            "encoding."
        ) from error
    except OSError as error:
        raise error_type(
            f"Cannot read {path}: {error.strerror}. Expected a readable text file. Check the path."
        ) from error
