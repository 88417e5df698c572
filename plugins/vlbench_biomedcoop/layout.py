"""Discovery of a dataset's split file and images: in a directory, a zip archive or the hub."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vlbench import DatasetError, DownloadError, discard, download, unpack

URL_TEMPLATE = "https://huggingface.co/datasets/TahaKoleilat/BiomedCoOp/resolve/main/{}.zip"
_SPLIT_FILES_URL = "https://github.com/HealthX-Lab/BiomedCoOp/tree/main/data"
# The images are in NAME/NAME, and extracting into a new directory adds another level.
_MAX_NESTING_DEPTH = 3


def find_split_file(subset: str, root: Path | None) -> Path:
    """Return the path of the split file of `subset`.

    Args:
        subset: The authors' name for the dataset.
        root: A split file, zip archive or directory, or None to download the dataset.

    Raises:
        DatasetError: If there is no split file, or `root` is that of another dataset.
    """
    filename = f"split_{subset}.json"
    if root and root.suffix.lower() == ".json":
        if subset.casefold() not in root.stem.casefold():
            raise DatasetError(f"--data {root} is not the split file of {subset}. Pass {filename}.")
        return root
    for directory in _iter_candidate_directories(subset, root):
        if (directory / filename).is_file():
            return directory / filename
    raise DatasetError(
        f"Cannot find {filename} in {root or 'the downloaded archive'}, in a subdirectory {subset} "
        f"or in {subset}.zip. Download the dataset from {URL_TEMPLATE.format(subset)}, or only its "
        f"split file from {_SPLIT_FILES_URL}."
    )


def find_image_directory(subset: str, root: Path | None, relative_paths: Sequence[str]) -> Path:
    """Return the first candidate directory that contains at least one of `relative_paths`.

    The core reports any other images that are missing.

    Args:
        subset: The authors' name for the dataset.
        root: A split file, zip archive or directory, or None to download the dataset.
        relative_paths: The image paths in the split file.

    Raises:
        DatasetError: If no directory contains any of `relative_paths`.
    """
    for directory in _iter_candidate_directories(subset, root):
        if directory.is_dir() and any((directory / path).is_file() for path in relative_paths):
            return directory
    raise DatasetError(
        f"Found no images of {subset}, such as {relative_paths[0]}, in "
        f"{root or 'the downloaded archive'}. Save {subset}.zip there from "
        f"{URL_TEMPLATE.format(subset)}, or omit --data to download it."
    )


def _iter_candidate_directories(subset: str, root: Path | None) -> Iterator[Path]:
    """Yield the directories that may contain the files of `subset`.

    If `root` is a directory, its archives come last, so that they are extracted only when needed.
    """
    if root is None:
        yield from _list_nested_directories(subset, _download_subset(subset))
    elif root.is_file() and root.suffix.lower() != ".json":
        yield from _list_nested_directories(subset, unpack(root))
        yield from _list_nested_directories(subset, root.parent)
    else:
        local_directories = _list_nested_directories(subset, root if root.is_dir() else root.parent)
        yield from local_directories
        for directory in local_directories:
            archive_path = directory / f"{subset}.zip"
            if archive_path.is_file():
                yield from _list_nested_directories(subset, unpack(archive_path))


def _download_subset(subset: str) -> Path:
    """Download and extract the archive of `subset`, and return the output directory."""
    archive_path = download(URL_TEMPLATE.format(subset))
    try:
        return unpack(archive_path)
    except DownloadError:
        # No checksum is published, so corruption is detected only on extraction. Evict the archive
        # so that the next run downloads it again.
        discard(archive_path)
        raise


def _list_nested_directories(subset: str, base_directory: Path) -> list[Path]:
    """Return `base_directory` and its nested subdirectories named `subset`, deepest first.

    The order matters because `base_directory` may contain another dataset's class directories.
    """
    directories = [base_directory]
    for _ in range(_MAX_NESTING_DEPTH):
        directories.append(directories[-1] / subset)
    return directories[::-1]
