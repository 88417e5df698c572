"""Lookup of KAD's checkpoint, which users download manually."""

import re
from pathlib import Path

from vlbench import ModelError, cache_folder

# KAD's README also links an older directory, for 512 and 1024 px only, which users report empty:
# https://github.com/xiaoman-zhang/KAD/issues/26
_RELEASE_URL = "https://drive.google.com/drive/folders/1ArEgk-VNKZnXd5Fjkf6tiNA4YvBDZCCF"
_CHECKPOINT_FILENAME = "best_valid.pt"


def find_checkpoint(weights: Path | None, resolution: int) -> Path:
    """Return the path of the checkpoint for `resolution`.

    Args:
        weights: The checkpoint file, a directory of the release, or None to search the cache.
        resolution: Input size in pixels: 224, 512 or 1024.

    Raises:
        ModelError: If there is no checkpoint, or its directory name indicates another resolution.
    """
    relative_path = Path(f"KAD_{resolution}", _CHECKPOINT_FILENAME)
    if weights is None:
        candidate_paths = [cache_folder("weights") / relative_path]
    elif weights.is_dir():
        candidate_paths = [
            weights / relative_path,
            weights / "KAD_Models" / relative_path,
            weights / _CHECKPOINT_FILENAME,
        ]
    else:
        candidate_paths = [weights]
    checkpoint_path = next((path for path in candidate_paths if path.is_file()), None)
    if checkpoint_path is None:
        raise ModelError(
            f"KAD checkpoint not found at {candidate_paths[0]}. Download "
            f"{relative_path.as_posix()} manually from {_RELEASE_URL} (linked from "
            "https://github.com/xiaoman-zhang/KAD) and save it at that path, or pass its path as "
            "kad:weights=FILE."
        )
    # The 512 and 1024 px checkpoints have equal keys and shapes; only the directory name differs.
    match = re.fullmatch(r"KAD_(?P<size>224|512|1024)", checkpoint_path.absolute().parent.name)
    if match and int(match["size"]) != resolution:
        raise ModelError(
            f"{checkpoint_path} is KAD's {match['size']} px checkpoint, but got "
            f"resolution={resolution}. Set resolution={match['size']}."
        )
    return checkpoint_path
