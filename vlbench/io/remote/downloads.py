"""Cached downloads and extracted archives. Each cache entry is created atomically."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

lazy from filelock import FileLock, Timeout
lazy from requests import RequestException

from vlbench.errors import DownloadError, OutputError
from vlbench.io.remote.archives import extract_archive
from vlbench.utils.atomic_io import PARTIAL_SUFFIX, write_bytes
from vlbench.utils.cache_paths import cache_folder
from vlbench.utils.hashing import hash_values, path_digest
from vlbench.utils.output_checksums import ChecksumStore
from vlbench.utils.output_guard import discard
from vlbench.utils.progress import logger
lazy from vlbench.io.remote.resumable_http import ResumableDownload, describe_error

_LISTING_FILE_NAME = "listing"


def download(
    url: str, *, sha256: str | None = None, md5: str | None = None, name: str | None = None
) -> Path:
    """Download a file into the cache, unless it is already cached.

    The checksum is verified after the download, and again if the cached file has changed. A file
    that the user saves at the returned path is verified in the same way. An interrupted download
    is retried and resumed, including by a later call.

    Args:
        url: The HTTP or HTTPS URL of the file.
        sha256: The expected SHA-256 digest, in hexadecimal.
        md5: The expected MD5 digest, in hexadecimal. Ignored if `sha256` is set.
        name: The file name in the cache. Defaults to the last component of the URL's path.

    Returns:
        The path of the cached file.

    Raises:
        DownloadError: If the download fails, or the file does not match the checksum.
        OutputError: If the cache is not writable.
    """
    checksum = None
    if sha256:
        checksum = f"sha256:{sha256}"
    elif md5:
        checksum = f"md5:{md5}"
    file_name = PurePosixPath(name or unquote(urlsplit(url).path)).name or "download"
    path = cache_folder("downloads", hash_values(checksum or url)[:16], file_name)
    if not _is_valid_cached_file(path, checksum):
        with _lock_cache_entry(path):
            if not _is_valid_cached_file(path, checksum):
                _fetch_file(url, checksum, path)
                _get_verification_marker(path, checksum).touch()
                # Pruning deletes only files with a recorded checksum.
                ChecksumStore(path.parent).add_entry(path)
    return path


def unpack(archive: Path) -> Path:
    """Extract a zip or tar archive into the cache, unless it is already extracted.

    Args:
        archive: The path of the archive.

    Returns:
        The cache directory that contains the archive's files. Treat it as read-only.

    Raises:
        DownloadError: If `archive` does not exist, is corrupt, exceeds the size limits, or
            contains a link, a device or a path outside the directory.
        OutputError: If the cache is not writable, or the disk is full.
    """
    archive_path = Path(archive)
    if not archive_path.is_file():
        raise DownloadError(
            f"Cannot extract {archive_path}: no such file. Pass the path of an existing zip or tar "
            "archive."
        )
    output_directory = cache_folder("unpacked", path_digest(archive_path)[:16], "files")
    if not is_extraction_complete(output_directory):
        with _lock_cache_entry(output_directory):
            if not is_extraction_complete(output_directory):
                _extract_atomically(archive_path, output_directory)
    return output_directory


def is_extraction_complete(directory: Path) -> bool:
    """Return whether `directory` still has exactly the extracted files, at their original sizes."""
    listing_path = directory.with_name(_LISTING_FILE_NAME)
    return (
        directory.is_dir()
        and listing_path.exists()
        and listing_path.read_bytes() == _hash_listing(directory)
    )


def _extract_atomically(archive_path: Path, output_directory: Path) -> None:
    staging_directory = output_directory.with_name(f".{output_directory.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left it.
    try:
        staging_directory.mkdir()
        extract_archive(archive_path, staging_directory)
        shutil.rmtree(output_directory, ignore_errors=True)
        listing_path = output_directory.with_name(_LISTING_FILE_NAME)
        write_bytes(listing_path, _hash_listing(staging_directory))
        staging_directory.replace(output_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _hash_listing(directory: Path) -> bytes:
    """Hash the relative paths and sizes of the files in `directory`, except hidden files."""
    size_by_path = {
        str(path.relative_to(directory)): path.stat().st_size
        for path in directory.rglob("[!.]*")
        if path.is_file()
    }
    return hash_values(size_by_path).encode()


def _get_verification_marker(path: Path, checksum: str | None) -> Path:
    """Return the path of an empty file that exists if the content of `path` matched `checksum`."""
    return path.with_name(f".{hash_values(path_digest(path), checksum)}.checked")


def _is_valid_cached_file(path: Path, checksum: str | None) -> bool:
    """Return whether `path` exists and matches `checksum`, and record a successful check."""
    if not path.is_file():
        return False
    marker_path = _get_verification_marker(path, checksum)
    if not marker_path.exists():
        if not _has_valid_checksum(path, checksum):
            return False
        write_bytes(marker_path, b"")
    return True


def _has_valid_checksum(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    algorithm, expected_digest = checksum.lower().split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected_digest


@contextmanager
def _lock_cache_entry(target_path: Path) -> Iterator[None]:
    """Hold an interprocess lock on `target_path`, and convert `OSError` to `OutputError`."""
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target_path.with_name(f".{target_path.name}.lock"))
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                logger.info("Waiting for another process to finish writing %s", target_path)
                stack.enter_context(lock)
            yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {target_path}: {error.strerror or error}. Free disk space, or set "
            "VLBENCH_CACHE to a writable directory."
        ) from error


def _fetch_file(url: str, checksum: str | None, target_path: Path) -> None:
    """Download `url`, verify `checksum`, and move the file to `target_path`."""
    remedy = f"Retry, or download the file manually and save it as {target_path}"
    if target_path.exists():
        remedy += "\nThe existing file at that path does not match the expected checksum."
    transfer = ResumableDownload(url, target_path, has_checksum=checksum is not None)
    # A resumed file may combine two versions, so a mismatch after resuming is retried once.
    for _ in range(2):
        try:
            is_resumed = transfer.fetch_remaining_bytes()
        except RequestException as error:
            raise DownloadError(
                f"Cannot download {url}: {describe_error(error)}. {remedy}"
            ) from error
        if _has_valid_checksum(transfer.partial_path, checksum):
            discard(target_path)
            transfer.partial_path.replace(target_path)
            transfer.delete_partial_files()
            return
        transfer.delete_partial_files()
        if not is_resumed:
            break
    raise DownloadError(
        f"The file downloaded from {url} does not match the expected checksum {checksum}, and was "
        f"deleted. {remedy}"
    )
