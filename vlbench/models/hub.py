"""Resolution of a model's files, in a local directory or on the Hugging Face Hub."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub.errors import GatedRepoError

from vlbench.errors import DownloadError, ModelError
from vlbench.utils.cache_paths import cache_folder, read_cache_entry, write_cache_entry
from vlbench.utils.hashing import hash_values

_CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(
    model: str,
    *,
    weights: Sequence[str] = _WEIGHT_PATTERNS,
    also: Sequence[str] = (),
    revision: str | None = None,
) -> Path:
    """Return the directory of a local or Hugging Face Hub model, and download it on first use.

    Configuration and tokenizer files are always downloaded. Later calls return the same commit
    without a network request, until the `models` section of the cache is pruned.

    Args:
        model: A local directory, or a hub id such as `"facebook/dinov2-small"`.
        weights: Glob patterns of weight files, in order of preference. Only the first pattern
            that matches is downloaded. An empty sequence downloads no weights.
        also: Glob patterns of additional files to download.
        revision: A branch, tag or commit. None selects the default branch.

    Returns:
        The local directory. For a hub model, its name is the commit hash.

    Raises:
        ModelError: If `model` is a path but not a directory, or no `weights` pattern matches.
        DownloadError: If the repository is gated or cannot be downloaded.
    """
    local_directory = Path(model).expanduser()
    if local_directory.is_dir():
        return local_directory
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or "\\" in model:
        raise ModelError(
            f"The model directory {model} does not exist. Specify a local directory or a Hugging "
            "Face Hub id."
        )
    cache_entry_path = cache_folder(
        "models", hash_values(model, list(weights), list(also), revision)
    )
    if cache_entry := read_cache_entry(cache_entry_path):
        cached_directory, *file_names = cache_entry.decode().split("\n")
        if all(Path(cached_directory, file_name).is_file() for file_name in file_names):
            return Path(cached_directory)
    snapshot_directory = _download_snapshot(model, weights, [*_CONFIG_PATTERNS, *also], revision)
    file_names = [path.name for path in snapshot_directory.iterdir() if path.is_file()]
    write_cache_entry(cache_entry_path, "\n".join([str(snapshot_directory), *file_names]).encode())
    return snapshot_directory


def _download_snapshot(
    repo_id: str, weight_patterns: Sequence[str], config_patterns: list[str], revision: str | None
) -> Path:
    """Download `config_patterns`, and the first of `weight_patterns` that matches a file."""

    def download_files(patterns: list[str]) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )

    try:
        snapshot_directory = download_files(config_patterns)
        # Requesting a pattern without a match prints a warning, so the file names are listed
        # first. Cached weights need no listing, which also works offline.
        file_names = [path.name for path in snapshot_directory.iterdir()]
        if weight_patterns and not _find_matching_pattern(weight_patterns, file_names):
            file_names = huggingface_hub.list_repo_files(repo_id, revision=revision)
        if pattern := _find_matching_pattern(weight_patterns, file_names):
            return download_files([pattern])
    except GatedRepoError as error:
        raise DownloadError(
            f"The model {repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub client also propagates the errors of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(
            f"Cannot download {repo_id} from the Hugging Face Hub: {reason}\nCheck the model id "
            "and the network connection, log in with `hf auth login` if the model is private, or "
            "specify a local directory."
        ) from error
    if weight_patterns:
        raise ModelError(
            f"The model {repo_id} has no weights matching {' or '.join(weight_patterns)}. Pass the "
            "id of a repository that contains such a file at its top level."
        )
    return snapshot_directory


def _find_matching_pattern(patterns: Sequence[str], file_names: Sequence[str]) -> str | None:
    """Return the first of `patterns` that matches a file at the top level of a repository."""
    top_level_names = [name for name in file_names if "/" not in name]
    return next((pattern for pattern in patterns if fnmatch.filter(top_level_names, pattern)), None)
