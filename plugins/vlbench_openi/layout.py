"""Discovery of OpenI's files in a directory, and download of the official archives."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vlbench import DatasetError, download, unpack

from .reports import RadiologyReport, read_csv_reports, read_xml_report

BASE_URL = "https://openi.nlm.nih.gov/imgs/collections/"
REPORT_ARCHIVE = "NLMCXR_reports.tgz"
IMAGE_ARCHIVE = "NLMCXR_png.tgz"
ARCHIVE_SHA256 = {
    REPORT_ARCHIVE: "8fb6de7eec73d8c3665067ad4bb003ccd57f971ae316d2642e1627ac7268667a",
    IMAGE_ARCHIVE: "baf3abfe19ba5d58efe69002aed1e71aa2e6d5efb3238db9adcac210ad44bdf2",
}
_REPORT_TABLE_NAMES = ("indiana_reports.csv", "openIdf.csv")
_STEM_PATTERN = r"_IM-(?P<suffix_with_study>\d+-(?P<suffix>[\d-]+))"
_OFFICIAL_IMAGE_PATTERN = re.compile(
    rf"CXR(?P<number>\d+)(?:_1)?{_STEM_PATTERN}\.png", re.IGNORECASE
)
_KAGGLE_IMAGE_PATTERN = re.compile(rf"(?P<number>\d+){_STEM_PATTERN}\.dcm\.png", re.IGNORECASE)
_MAX_DEPTH = 4


def download_archive(archive_name: str) -> Path:
    """Return the path of an official archive, downloading it unless it is cached."""
    return download(BASE_URL + archive_name, sha256=ARCHIVE_SHA256[archive_name])


def iter_files(directory: Path, max_depth: int = _MAX_DEPTH) -> Iterator[Path]:
    """Yield the non-hidden files up to `max_depth` levels below `directory`, in sorted order.

    Symbolic links are followed.
    """
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise DatasetError(
            f"Cannot list the directory {directory}: {error.strerror}. Expected a readable "
            "directory. Check the --data path and its permissions."
        ) from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield Path(entry)
        elif max_depth > 0:
            yield from iter_files(Path(entry), max_depth - 1)


def read_reports(path: Path) -> list[RadiologyReport]:
    """Read the reports from `path`, which is an archive of XML files or a CSV table."""
    if path.name.casefold().endswith((".tgz", ".tar", ".tar.gz", ".zip")):
        xml_paths = _filter_xml_reports(iter_files(unpack(path)))
        return [read_xml_report(xml_path) for xml_path in xml_paths]
    return read_csv_reports(path)


def find_reports(file_paths: Sequence[Path]) -> list[RadiologyReport] | None:
    """Read the reports from the preferred source in `file_paths`, or return None if there is none.

    The order of preference is the official archive, its XML files, Kaggle's table, BERTHop's table.
    """
    if archive_path := _find_file(file_paths, REPORT_ARCHIVE):
        return read_reports(archive_path)
    if xml_paths := _filter_xml_reports(file_paths):
        return [read_xml_report(xml_path) for xml_path in xml_paths]
    for table_name in _REPORT_TABLE_NAMES:
        if table_path := _find_file(file_paths, table_name):
            return read_csv_reports(table_path)
    return None


def find_images(file_paths: Sequence[Path], frontal_suffixes: Mapping[int, str]) -> dict[int, Path]:
    """Return the frontal image of each report, from the most complete edition in `file_paths`.

    The official and Kaggle editions are never mixed, because their pixel values differ.

    Args:
        file_paths: Candidate files, which may include the official image archive.
        frontal_suffixes: File name suffix of the frontal image, by report number.

    Returns:
        The image paths by report number. Reports without an image are omitted.
    """
    official_images = _match_images(file_paths, _OFFICIAL_IMAGE_PATTERN, frontal_suffixes)
    kaggle_images = _match_images(file_paths, _KAGGLE_IMAGE_PATTERN, frontal_suffixes)
    editions = [official_images, kaggle_images]
    if len(official_images) < len(frontal_suffixes):
        archive_path = _find_file(file_paths, IMAGE_ARCHIVE)
        if archive_path is not None:
            editions.insert(0, extract_images(archive_path, frontal_suffixes))
    return max(editions, key=len)


def extract_images(archive_path: Path, frontal_suffixes: Mapping[int, str]) -> dict[int, Path]:
    """Extract `archive_path` into the cache, and return `find_images` of its files."""
    return find_images(list(iter_files(unpack(archive_path))), frontal_suffixes)


def _match_images(
    file_paths: Iterable[Path], pattern: re.Pattern[str], frontal_suffixes: Mapping[int, str]
) -> dict[int, Path]:
    """Return the first path that matches `pattern` and the frontal suffix, by report number."""
    image_paths: dict[int, Path] = {}
    for path in file_paths:
        if match := pattern.fullmatch(path.name):
            report_number = int(match["number"])
            if frontal_suffixes.get(report_number) in match.group("suffix_with_study", "suffix"):
                image_paths.setdefault(report_number, path)
    return image_paths


def _filter_xml_reports(file_paths: Iterable[Path]) -> list[Path]:
    return [path for path in file_paths if path.suffix == ".xml" and path.stem.isdecimal()]


def _find_file(file_paths: Iterable[Path], file_name: str) -> Path | None:
    return next((path for path in file_paths if path.name.casefold() == file_name.casefold()), None)
