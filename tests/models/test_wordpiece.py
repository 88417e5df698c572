"""The `WordPiece` tokenizer."""

import pytest
from tokenizers import BertWordPieceTokenizer

from vlbench import ModelError, WordPiece

TOKENS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "Mild", "mild", "ede", "##ma", ",", "\u2028x"]


@pytest.fixture
def vocabulary_path(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(TOKENS) + "\n", encoding="utf-8")
    return tmp_path / "vocab.txt"


def test_encode_lowercases_splits_pads_and_truncates(vocabulary_path):
    tokenizer = WordPiece.read(str(vocabulary_path))
    token_ids, attention_mask = tokenizer.encode([" Mild ÉDEMA, rest ", "heart"], max_length=6)
    assert token_ids.tolist() == [[1, 5, 6, 7, 8, 2], [1, 0, 2, 3, 3, 3]]
    assert attention_mask.tolist() == [[1] * 6, [1, 1, 1, 0, 0, 0]]


def test_digest_depends_on_token_ids_not_file_format(tmp_path, vocabulary_path):
    reference_tokenizer = WordPiece.read(str(tmp_path))
    assert reference_tokenizer.size == len(TOKENS)
    vocabulary_path.write_bytes("\r\n".join([*TOKENS, "", ""]).encode("utf-8-sig"))
    assert WordPiece.read(str(vocabulary_path)).digest == reference_tokenizer.digest
    vocabulary_path.write_text("\n".join(reversed(TOKENS)), encoding="utf-8")
    assert WordPiece.read(str(vocabulary_path)).digest != reference_tokenizer.digest
    vocabulary_path.unlink()
    BertWordPieceTokenizer(reference_tokenizer.ids).save(str(tmp_path / "tokenizer.json"))
    assert WordPiece.read(str(tmp_path)).digest == reference_tokenizer.digest


@pytest.mark.parametrize(
    ("filename", "pattern"),
    [
        ("vocab.txt", r"no \[PAD\]"),
        ("tokenizer.json", r"parse .*tokenizer\.json"),
        ("index.html", r"no vocab\.txt"),
    ],
)
def test_read_rejects_invalid_vocabulary(tmp_path, filename, pattern):
    (tmp_path / filename).write_text("<html>Sign in</html>")
    with pytest.raises(ModelError, match=pattern):
        WordPiece.read(str(tmp_path))


def test_validate_vocabulary_checks_size_and_cls_id(vocabulary_path):
    def validate_against(sizes, cls_id):
        WordPiece.read(str(vocabulary_path)).validate_vocabulary(
            "vocab.txt", expected_location="lab/bert", expected_sizes=sizes, expected_cls_id=cls_id
        )

    validate_against(sizes=(8, 10), cls_id=1)
    with pytest.raises(ModelError, match=r"vocab\.txt.*8 or 9.*got 10.*lab/bert"):
        validate_against(sizes=(8, 9), cls_id=1)
    with pytest.raises(ModelError, match=r"id 2, got .* id 1"):
        validate_against(sizes=(10,), cls_id=2)
