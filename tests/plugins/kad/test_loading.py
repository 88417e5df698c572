"""Lookup and loading of KAD's checkpoint and vocabulary."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.plugins.oracles import assert_reports_keys, build_zero_checkpoint, write_vocabulary
from vlbench import ModelError
from vlbench_kad.backbone import Kad


def save_checkpoint(checkpoint, checkpoint_path):
    checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, checkpoint_path)
    return checkpoint_path


def test_missing_checkpoint_error_gives_url_and_cache_path(cache):
    with pytest.raises(ModelError, match=r"drive\.google\.com/drive/folders/1ArEgk") as error:
        Kad(512).fingerprint()
    assert str(cache / "weights/KAD_512/best_valid.pt") in str(error.value)


def test_fingerprint_depends_on_cached_checkpoint(cache):
    checkpoint_path = save_checkpoint({"epoch": 1}, cache / "weights/KAD_512/best_valid.pt")
    initial_fingerprint = Kad(512).fingerprint()
    save_checkpoint({"epoch": 2}, checkpoint_path)
    assert Kad(512).fingerprint() != initial_fingerprint


@pytest.mark.parametrize("subdirectory", ["", "KAD_Models", "KAD_Models/KAD_512"])
def test_weights_accepts_any_release_directory(tmp_path, subdirectory):
    save_checkpoint({}, tmp_path / "KAD_Models/KAD_224/best_valid.pt")
    expected_path = save_checkpoint({}, tmp_path / "KAD_Models/KAD_512/best_valid.pt")
    assert Kad(512, tmp_path / subdirectory).checkpoint_path == expected_path


def test_resolution_mismatch_is_detected_from_directory_name(tmp_path):
    checkpoint_path = save_checkpoint({}, tmp_path / "KAD_1024/best_valid.pt")
    with pytest.raises(ModelError, match=r"resolution=512.*resolution=1024"):
        Kad(512, checkpoint_path).fingerprint()


@pytest.mark.parametrize(("checkpoint_resolution", "resolution"), [(224, 512), (512, 224)])
def test_resolution_mismatch_is_detected_from_shapes(tmp_path, checkpoint_resolution, resolution):
    checkpoint = build_zero_checkpoint(f"kad-{checkpoint_resolution}")
    checkpoint_path = save_checkpoint(checkpoint, tmp_path / "kad.pt")
    pattern = f"resolution={resolution}.*resolution={checkpoint_resolution}"
    with pytest.raises(ModelError, match=pattern):
        Kad(resolution, checkpoint_path).build()


def test_build_reports_missing_and_unexpected_keys(tmp_path):
    checkpoint = build_zero_checkpoint("kad-224")
    del checkpoint["image_encoder"]["res_features.6.5.conv3.weight"]
    checkpoint["model"]["extra.bias"] = torch.zeros(1)
    with pytest.raises(ModelError) as error:
        Kad(weights=save_checkpoint(checkpoint, tmp_path / "kad.pt")).build()
    assert_reports_keys(
        error.value,
        missing_key="image_encoder.res_features.6.5.conv3.weight",
        unexpected_key="model.extra.bias",
    )


def test_build_rejects_knowledge_encoder_checkpoint(tmp_path):
    checkpoint_path = save_checkpoint({"state_dict": {}, "epoch": 3}, tmp_path / "epoch_latest.pt")
    with pytest.raises(ModelError, match=r"'image_encoder'.*best_valid\.pt"):
        Kad(weights=checkpoint_path).build()


def test_resolution_1024_encodes_images_without_tokenizer(tmp_path):
    checkpoint_path = save_checkpoint(build_zero_checkpoint("kad-512"), tmp_path / "kad.pt")
    kad = Kad(1024, checkpoint_path, tokenizer=str(tmp_path / "absent"))
    features = kad.encode_images([kad.prepare(Image.new("L", (50, 40)))], tokens=True)
    assert features["tokens"].shape == (1, 1024, 768)
    with pytest.raises(ModelError, match="absent"):
        kad.text_fingerprint()


def test_prepare_treats_rgb_channels_like_grayscale_images():
    rgb_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8))
    expected = [Kad().prepare(channel)[index] for index, channel in enumerate(rgb_image.split())]
    np.testing.assert_array_equal(Kad().prepare(rgb_image), expected)


@pytest.mark.parametrize(
    ("vocabulary_size", "cls_id", "check_vocabulary"),
    [
        pytest.param(28895, 2, True, id="Med-KEBERT"),
        pytest.param(30522, 2, True, id="full-text PubMedBERT"),
        pytest.param(30522, 101, False, id="unchecked"),
    ],
)
def test_text_fingerprint_accepts_compatible_vocabulary(
    tmp_path, vocabulary_size, cls_id, check_vocabulary
):
    vocabulary_path = write_vocabulary(tmp_path / "vocab.txt", vocabulary_size, cls_id)
    kad = Kad(tokenizer=vocabulary_path, check_vocabulary=check_vocabulary)
    assert kad.text_fingerprint() == kad.vocabulary.digest


@pytest.mark.parametrize(
    ("vocabulary_size", "cls_id", "check_vocabulary"),
    [
        pytest.param(30522, 101, True, id="bert-base-uncased"),
        pytest.param(28996, 101, True, id="Bio_ClinicalBERT"),
        pytest.param(5000, 2, True, id="truncated"),
        pytest.param(31090, 102, False, id="too large"),
    ],
)
def test_text_fingerprint_rejects_incompatible_vocabulary(
    tmp_path, vocabulary_size, cls_id, check_vocabulary
):
    vocabulary_path = write_vocabulary(tmp_path / "vocab.txt", vocabulary_size, cls_id)
    kad = Kad(tokenizer=vocabulary_path, check_vocabulary=check_vocabulary)
    with pytest.raises(ModelError, match=f"got {vocabulary_size} tokens.*xmcmic/Med-KEBERT"):
        kad.text_fingerprint()


def test_fingerprints_import_no_model_library(tmp_path):
    (tmp_path / "best_valid.pt").write_bytes(b"weights")
    write_vocabulary(tmp_path / "vocab.txt", 28895, 2)
    script = (
        "import pathlib, sys; from vlbench_kad.backbone import Kad;"
        "kad = Kad(weights=pathlib.Path(), tokenizer='.'); kad.fingerprint();"
        "kad.text_fingerprint(); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"set()\n"
