"""A BERT tokenizer that loads without torch or transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import BertWordPieceTokenizer, Tokenizer

from vlbench.components.arrays import Ints
from vlbench.errors import ModelError
from vlbench.models.hub import model_folder
from vlbench.utils.atomic_io import read_text
from vlbench.utils.hashing import hash_values

_VOCABULARY_FILENAMES = ("vocab.txt", "tokenizer.json")
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


@dataclass(frozen=True, eq=False)
class WordPiece:
    """BERT's WordPiece tokenizer. It always lowercases, regardless of any saved configuration."""

    ids: dict[str, int]
    """The id of each token."""

    @classmethod
    def read(cls, location: str) -> WordPiece:
        """Load a vocabulary.

        Args:
            location: Path of a vocab.txt or tokenizer.json, or a directory or hub id with one.

        Returns:
            A tokenizer with that vocabulary.

        Raises:
            ModelError: If the file is missing, cannot be parsed, or lacks a BERT special token.
        """
        vocabulary_path = _find_vocabulary_file(location)
        content = read_text(vocabulary_path, ModelError)
        if vocabulary_path.suffix == ".json":
            try:
                token_ids = Tokenizer.from_str(content).get_vocab()
            except Exception as error:  # tokenizers raises no more specific type.
                raise ModelError(
                    f"Cannot parse the tokenizer {vocabulary_path}: {error}. Expected a Hugging "
                    "Face tokenizer.json file. Download it again."
                ) from error
        else:
            lines = content.rstrip().split("\n")
            token_ids = {line.rstrip(): index for index, line in enumerate(lines)}
        for token in _SPECIAL_TOKENS:
            if token not in token_ids:
                raise ModelError(
                    f"The vocabulary {vocabulary_path} has no {token} token. Expected a BERT "
                    f"vocabulary with the special tokens {', '.join(_SPECIAL_TOKENS)}."
                )
        return cls(token_ids)

    @property
    def size(self) -> int:
        """The number of rows that an embedding table needs: the largest token id plus one."""
        return max(self.ids.values()) + 1

    @cached_property
    def digest(self) -> str:
        """A hash of the tokens and their ids, independent of the file format."""
        return hash_values(self.ids)

    def validate_vocabulary(
        self,
        location: str,
        *,
        expected_location: str,
        expected_sizes: Sequence[int],
        expected_cls_id: int,
    ) -> None:
        """Check that the vocabulary matches the one that a model was trained with.

        Args:
            location: The source of this vocabulary, for the error message.
            expected_location: The source of the model's vocabulary, suggested as the remedy.
            expected_sizes: The valid values of `size`.
            expected_cls_id: The id of the [CLS] token in the model's vocabulary.

        Raises:
            ModelError: If the size or the [CLS] id differs.
        """
        cls_id = self.ids["[CLS]"]
        if self.size not in expected_sizes or cls_id != expected_cls_id:
            raise ModelError(
                f"The tokenizer {location} does not match the model: expected "
                f"{' or '.join(map(str, expected_sizes))} tokens with [CLS] id {expected_cls_id}, "
                f"got {self.size} tokens with [CLS] id {cls_id}. Use {expected_location}, or a "
                "local copy of it."
            )

    def encode(self, texts: Sequence[str], max_length: int) -> tuple[Ints, Ints]:
        """Tokenize a batch of texts, padding them to the longest.

        Args:
            texts: The N texts.
            max_length: Maximum number of tokens per text, including [CLS] and [SEP]. Longer texts
                are truncated.

        Returns:
            The token ids and the attention mask, both of shape (N, L) with L <= `max_length`.
        """
        tokenizer = BertWordPieceTokenizer(self.ids, lowercase=True)
        tokenizer.enable_truncation(max_length)
        tokenizer.enable_padding(pad_id=self.ids["[PAD]"])
        encodings = tokenizer.encode_batch(list(texts))
        token_ids = np.array([encoding.ids for encoding in encodings])
        attention_mask = np.array([encoding.attention_mask for encoding in encodings])
        return token_ids, attention_mask


def _find_vocabulary_file(location: str) -> Path:
    """Return `location` if it is a file, else the vocabulary file of that directory or hub id."""
    local_path = Path(location).expanduser()
    if local_path.is_file():
        return local_path
    model_directory = model_folder(location, weights=())
    for filename in _VOCABULARY_FILENAMES:
        if (model_directory / filename).is_file():
            return model_directory / filename
    raise ModelError(
        f"The tokenizer {location} contains no {' or '.join(_VOCABULARY_FILENAMES)}. Pass a "
        "directory or hub id that contains one of these files."
    )
