"""Construction of `BertHopNetwork` from a BERT or VisualBERT checkpoint directory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from vlbench import ConfigError, ModelError, VlbenchError

from .network import BertHopNetwork

_MODEL_CLASS_NAMES = {"bert": "BertModel", "visual_bert": "VisualBertModel"}


def load_pretrained(
    model_directory: Path,
    tokenizer_directory: Path,
    *,
    max_tokens: int,
    class_count: int,
    visual_width: int,
) -> tuple[BertHopNetwork, Tokenizer]:
    """Load a pretrained encoder and its tokenizer, and attach a randomly initialized head.

    Args:
        model_directory: Directory of a BERT or VisualBERT checkpoint.
        tokenizer_directory: Directory that contains `tokenizer.json` or `vocab.txt`.
        max_tokens: Length at which the tokenizer truncates reports. It never pads them.
        class_count: Number of output logits.
        visual_width: Dimension of the visual tokens, or 0 for a report-only model.

    Raises:
        ModelError: If the checkpoint is invalid, or the vocabulary is too large for it.
        ConfigError: If `max_tokens` exceeds the number of position embeddings.
    """
    try:
        with _suppress_transformers_logging():
            bert, loading_info = _get_model_class(model_directory).from_pretrained(
                model_directory, dtype=torch.float32, output_loading_info=True
            )
            bert_tokenizer = transformers.BertTokenizer.from_pretrained(tokenizer_directory)
            tokenizer = bert_tokenizer.backend_tokenizer
    except VlbenchError:
        raise
    except Exception as error:  # The exception type depends on where a file is corrupt.
        raise ModelError(
            f"Cannot load the BERT checkpoint in {model_directory}: {error}. Set 'init' to a valid "
            "BERT or VisualBERT checkpoint."
        ) from error
    # Masked language model checkpoints have no pooler. It is always trained, so it may be missing.
    missing_keys = [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    if missing_keys:
        raise ModelError(
            f"The checkpoint in {model_directory} is missing {len(missing_keys)} weights that "
            f"config.json requires, such as {min(missing_keys)}. Set 'init' to a complete "
            "checkpoint."
        )
    if tokenizer.get_vocab_size() > bert.config.vocab_size:
        raise ModelError(
            f"The tokenizer in {tokenizer_directory} has {tokenizer.get_vocab_size()} tokens, but "
            f"the model has vocab_size={bert.config.vocab_size}. Set 'tokenizer' to the "
            "tokenizer used in pretraining."
        )
    position_count = bert.config.max_position_embeddings
    if max_tokens > position_count:
        raise ConfigError(
            f"max_tokens must be at most {position_count}, the number of position embeddings of "
            f"the model in {model_directory}, got {max_tokens}."
        )
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return BertHopNetwork(bert, class_count, visual_width), tokenizer


def create_network(
    config: Mapping[str, Any], class_count: int, visual_width: int
) -> BertHopNetwork:
    """Create a randomly initialized network from the BERT `config` of a saved classifier."""
    bert = transformers.BertModel(transformers.BertConfig(**{**config, "model_type": "bert"}))
    return BertHopNetwork(bert, class_count, visual_width)


def _get_model_class(model_directory: Path) -> Any:
    config = json.loads((model_directory / "config.json").read_bytes())
    # Legacy configurations, such as BlueBERT's, may have no `model_type`.
    model_type = config.get("model_type", "bert")
    if model_type not in _MODEL_CLASS_NAMES:
        raise ModelError(
            f"Unsupported model_type '{model_type}' in {model_directory}: expected 'bert' or "
            "'visual_bert'. Set 'init' to a BERT or VisualBERT checkpoint."
        )
    return getattr(transformers, _MODEL_CLASS_NAMES[model_type])


@contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    """Disable progress bars and the loader's report of unused pretraining heads."""
    verbosity = transformers.logging.get_verbosity()
    progress_bar_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if progress_bar_enabled:
            transformers.logging.enable_progress_bar()
