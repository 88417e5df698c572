"""The checksums by which vlbench verifies that it wrote a file, and that the file is unmodified."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlbench.errors import OutputError
from vlbench.utils.cache_paths import cache_folder, read_cache_entry
from vlbench.utils.hashing import hash_file

CHECKSUM_DIRECTORY = ".vlbench"

_PATH_DIGEST_LENGTH = 12
_CONTENT_DIGEST_LENGTH = 32
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class ChecksumStore:
    """The checksums of the files that vlbench wrote below `directory`.

    An entry is an empty file, `.vlbench/PATH_DIGEST-CONTENT_DIGEST`, where the path is relative to
    `directory`. Entries therefore move with the directory and reveal no file name. Concurrent
    processes and Git branches only create and delete entries, which cannot conflict.
    """

    directory: Path

    def is_unmodified(self, path: Path) -> bool:
        """Return whether `path` is a file with content that vlbench wrote to it."""
        if not path.is_file():
            return False
        return self._get_entry_path(path, path).exists() or _matches_cached_checksum(path)

    def list_entries(self, path: Path) -> list[Path]:
        """Return one entry for each recorded version of `path`."""
        return list((self.directory / CHECKSUM_DIRECTORY).glob(f"{self._hash_path(path)}-*"))

    def add_entry(self, path: Path, content_path: Path | None = None) -> Path:
        """Record a version of `path`, and return the entry.

        Args:
            path: The output file.
            content_path: A file that is about to be renamed to `path`, and is hashed instead of it.

        Raises:
            OutputError: If the entry cannot be created.
        """
        entry_path = self._get_entry_path(path, content_path or path)
        try:
            if not entry_path.exists():
                entry_path.parent.mkdir(exist_ok=True)
                entry_path.touch()
        except OSError as error:
            raise OutputError(
                f"Cannot record the checksum of {path} in {entry_path.parent}: {error.strerror}. "
                "Make that directory writable, or choose another output directory."
            ) from error
        return entry_path

    def delete_entries(self, path: Path, retained_entry: Path | None = None) -> None:
        """Delete the entries of `path` other than `retained_entry`."""
        for entry_path in self.list_entries(path):
            if entry_path != retained_entry:
                with suppress(OSError):  # An entry of an earlier version is still correct.
                    entry_path.unlink()

    def _get_entry_path(self, path: Path, content_path: Path) -> Path:
        name = f"{self._hash_path(path)}-{_hash_content(content_path)}"
        return self.directory / CHECKSUM_DIRECTORY / name

    def _hash_path(self, path: Path) -> str:
        relative_path = path.relative_to(self.directory).as_posix()
        return hashlib.sha256(os.fsencode(relative_path)).hexdigest()[:_PATH_DIGEST_LENGTH]


def _hash_content(path: Path) -> str:
    """Hash `path`. Git may convert the line endings of a text file, so CRLF is read as LF."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        is_text = b"\0" not in file.peek()[:512]
        while chunk := file.read(_CHUNK_BYTES):
            # Completing the line prevents a chunk boundary between CR and LF.
            digest.update((chunk + file.readline()).replace(b"\r\n", b"\n") if is_text else chunk)
    return digest.hexdigest()[:_CONTENT_DIGEST_LENGTH]


def _matches_cached_checksum(path: Path) -> bool:
    """Return whether `path` matches the checksum that vlbench 0.2.0 stored in the cache."""
    path_digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    checksum = read_cache_entry(cache_folder("receipts", path_digest))
    return checksum is not None and checksum.hex() == hash_file(path)
