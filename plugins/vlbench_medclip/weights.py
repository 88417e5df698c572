"""Lookup and download of MedCLIP's checkpoint."""

from pathlib import Path

from vlbench import DownloadError, ModelError, VlbenchError, discard, download, unpack

ARCHIVE_URLS = {
    "vit": "https://storage.googleapis.com/pytrial/medclip-vit-pretrained.zip",
    "resnet": "https://storage.googleapis.com/pytrial/medclip-pretrained.zip",
}
_CHECKPOINT_FILENAME = "pytorch_model.bin"


def find_checkpoint(weights: Path) -> Path:
    """Return the path of a local checkpoint file.

    Args:
        weights: The checkpoint file, or a directory or zip archive that contains it at any depth.

    Raises:
        ModelError: If `weights` does not exist, or does not contain exactly one checkpoint.
    """
    if not weights.exists():
        raise ModelError(
            f"weights={weights} does not exist. Pass MedCLIP's {_CHECKPOINT_FILENAME}, or a "
            "directory or zip archive that contains it."
        )
    # Test the suffix rather than the content, since torch checkpoints are also zip archives.
    if weights.is_file() and weights.suffix.lower() != ".zip":
        return weights
    directory = weights if weights.is_dir() else unpack(weights)
    checkpoint_paths = sorted(directory.rglob(_CHECKPOINT_FILENAME))
    if not checkpoint_paths:
        raise ModelError(
            f"{weights} contains no {_CHECKPOINT_FILENAME}. Expected MedCLIP's release. "
            "Pass its directory or zip archive as weights=PATH."
        )
    if len(checkpoint_paths) > 1:
        names = ", ".join(path.relative_to(directory).as_posix() for path in checkpoint_paths)
        raise ModelError(
            f"{weights} contains {len(checkpoint_paths)} checkpoints, expected one: {names}. "
            "Select one with weights=FILE."
        )
    return checkpoint_paths[0]


def download_checkpoint(variant: str) -> Path:
    """Download the authors' checkpoint for `variant` unless it is cached, and return its path.

    Raises:
        DownloadError: If the download fails, or the archive is corrupt or has no checkpoint.
    """
    url = ARCHIVE_URLS[variant]
    archive_path = None
    try:
        archive_path = download(url)
        return find_checkpoint(archive_path)
    except VlbenchError as error:
        # No checksum is published, so corruption is detected only on extraction. Evict the archive
        # so that the next run downloads it again.
        if archive_path is not None:
            discard(archive_path)
        raise DownloadError(
            f"Cannot download MedCLIP's {variant} weights. {error}\nRetry, or download {url} "
            "manually and pass it as weights=FILE."
        ) from error
