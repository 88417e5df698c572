"""Extraction of zip and tar archives: regular files only, into one directory, within limits."""

import errno
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import Any, override

from vlbench.errors import DownloadError
from vlbench.utils.progress import track

MAX_BYTES = 64 << 30
MAX_FILES = 500_000
MAX_COMPRESSION_RATIO = 200
RATIO_EXEMPT_BYTES = 256 << 20
"""The extracted size up to which `MAX_COMPRESSION_RATIO` does not apply."""

_MAX_TAR_HEADER_BYTES = 1 << 20
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)


def extract_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract the regular files of the zip or tar `archive_path` to `output_directory`.

    Args:
        archive_path: The archive. Its format is detected from its content.
        output_directory: An empty directory. The caller must remove it if extraction fails.

    Raises:
        DownloadError: If the archive is corrupt or encrypted, exceeds a size limit, or contains a
            link, a device or a path outside `output_directory`.
        OSError: If the disk is full.
    """
    try:
        with archive_path.open("rb") as file:
            is_zip = file.read(4) in _ZIP_SIGNATURES
        if is_zip:
            _extract_zip(archive_path, output_directory)
        else:
            _extract_tar(archive_path, output_directory)
    except (*_CORRUPTION_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
            raise
        reason, _, _ = str(error).partition(":\n")
        raise DownloadError(
            f"Cannot extract {archive_path}: {reason}. Expected a complete, unencrypted zip or "
            "tar archive. Download it again."
        ) from error


def _extract_zip(archive_path: Path, output_directory: Path) -> None:
    validator = _MemberValidator(archive_path, output_directory)
    with zipfile.ZipFile(archive_path) as archive:
        file_members = []
        for member in archive.infolist():
            # zipfile cannot limit the memory that the other compression methods use.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile(
                    f"compression method {member.compress_type} is unsupported; use deflate"
                )
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            validator.check_member(member.filename, member.file_size, is_special=is_link)
            if not member.filename.endswith(("/", "\\")):
                member.filename = _normalize_separators(member.filename)
                file_members.append(member)
        for member in track(file_members, f"Extracting {archive_path.name}"):
            archive.extract(member, output_directory)


def _extract_tar(archive_path: Path, output_directory: Path) -> None:
    validator = _MemberValidator(archive_path, output_directory)
    with _HeaderLimitedTarFile.open(archive_path) as archive:
        for member in track(archive, f"Extracting {archive_path.name}"):
            is_special = not (member.isfile() or member.isdir())
            validator.check_member(member.name, _get_extracted_size(member), is_special=is_special)
            if member.isfile():
                member.name = _normalize_separators(member.name)
                archive.extract(member, output_directory, set_attrs=False, filter="data")
        # tarfile treats a corrupt header as the end of the archive, and does not read as far as
        # the compressed stream's checksum.
        if archive.fileobj.read(1 << 20).strip(b"\0"):
            raise tarfile.ReadError("a member's header is corrupt")


def _get_extracted_size(member: tarfile.TarInfo) -> int:
    """Return the size that `member` can reach on disk.

    tarfile writes all regions of a sparse file, even those that end beyond its declared size.
    """
    regions: Any = member.sparse or ()  # typeshed declares this list of tuples as bytes.
    return max([member.size, *(offset + length for offset, length in regions)])


def _normalize_separators(member_name: str) -> str:
    """Replace backslashes in `member_name` with slashes.

    On POSIX, `zipfile` and `tarfile` do not treat them as separators.
    """
    return "/".join(PureWindowsPath(member_name).parts)


class _MemberValidator:
    """The checks on an archive's members that `tarfile.data_filter` and `zipfile` lack.

    Neither limits the size or number of files. Both rewrite an absolute path instead of rejecting
    it, and `zipfile` also drops `..`. The filter allows links inside the output directory, and
    `zipfile` extracts a link as a regular file.
    """

    def __init__(self, archive_path: Path, output_directory: Path) -> None:
        ratio_limit = MAX_COMPRESSION_RATIO * archive_path.stat().st_size
        self._archive_path = archive_path
        self._max_bytes = min(MAX_BYTES, max(RATIO_EXEMPT_BYTES, ratio_limit))
        self._free_bytes = shutil.disk_usage(output_directory).free
        self._total_bytes = 0
        self._member_count = 0

    def check_member(self, member_name: str, size_bytes: int, *, is_special: bool) -> None:
        """Validate `member_name` before it is read, and add `size_bytes` to the archive's total.

        Raises:
            DownloadError: If `is_special`, if `member_name` is absolute or contains `..`, or if
                the totals exceed a limit.
            OSError: If the total size exceeds the free disk space.
        """
        # Windows path rules are the stricter ones: they cover both separators, and drives.
        member_path = PureWindowsPath(member_name)
        if is_special or member_path.anchor or ".." in member_path.parts:
            raise DownloadError(
                f"Cannot extract {self._archive_path}: the member '{member_name}' is a link, a "
                "device or a path outside the archive, expected a regular file with a relative "
                "path. If you trust the archive, extract it manually and pass the directory."
            )
        self._total_bytes += size_bytes
        self._member_count += 1
        if self._total_bytes > self._max_bytes or self._member_count > MAX_FILES:
            raise DownloadError(
                f"Cannot extract {self._archive_path}: it is too large, with at least "
                f"{self._member_count:,} files and {self._total_bytes:,} bytes. The limits are "
                f"{MAX_FILES:,} files, {MAX_BYTES >> 30} GiB and {MAX_COMPRESSION_RATIO} times the "
                "archive's size. If you trust the archive, extract it manually and pass the "
                "directory."
            )
        if self._total_bytes > self._free_bytes:
            raise OSError(
                errno.ENOSPC,
                f"{self._archive_path.name} needs more than the {self._free_bytes:,} free bytes",
            )


class _HeaderLimitedTarFile(tarfile.TarFile):
    """A `TarFile` that limits the size of each member's headers.

    tarfile loads a long name or pax header of any size into memory before a filter is called.
    """

    @override
    def next(self) -> tarfile.TarInfo | None:
        stream = self.fileobj
        self.fileobj = _HeaderReader(stream)
        try:
            return super().next()
        finally:
            self.fileobj = stream


class _HeaderReader:
    """A stream wrapper that raises `TarError` instead of reading over `_MAX_TAR_HEADER_BYTES`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._requested_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size_bytes: int) -> Any:
        """Read `size_bytes` bytes, or raise `TarError` beyond `_MAX_TAR_HEADER_BYTES` in total."""
        self._requested_bytes += size_bytes
        if self._requested_bytes > _MAX_TAR_HEADER_BYTES:
            raise tarfile.TarError(f"a member's header exceeds {_MAX_TAR_HEADER_BYTES:,} bytes")
        return self._stream.read(size_bytes)
