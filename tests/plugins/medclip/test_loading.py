"""Lookup and loading of MedCLIP's checkpoint and vocabulary."""

import math
import subprocess
import sys
import zipfile

import pytest
import torch
from PIL import Image

from tests.plugins.oracles import assert_reports_keys, build_zero_checkpoint, write_vocabulary
from vlbench import ModelError
from vlbench_medclip.backbone import MedClip


@pytest.fixture
def checkpoint_path(tmp_path):
    (tmp_path / "release").mkdir()
    return tmp_path / "release/pytorch_model.bin"


def test_weights_accepts_file_directory_or_archive(tmp_path, checkpoint_path):
    torch.save({"logit_scale": torch.ones(())}, checkpoint_path)
    archive_path = tmp_path / "release.ZIP"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.write(checkpoint_path, "medclip-vit/pytorch_model.bin")
    for weights in (checkpoint_path, checkpoint_path.parent, archive_path):
        assert MedClip(weights=weights).checkpoint_path.read_bytes() == checkpoint_path.read_bytes()


def test_fingerprint_depends_on_checkpoint_content(checkpoint_path):
    torch.save({"logit_scale": torch.ones(())}, checkpoint_path)
    initial_fingerprint = MedClip(weights=checkpoint_path).fingerprint()
    checkpoint_path.write_bytes(b"other weights")
    assert MedClip(weights=checkpoint_path).fingerprint() != initial_fingerprint


def test_weights_must_contain_exactly_one_checkpoint(tmp_path, checkpoint_path):
    with pytest.raises(ModelError, match=r"pytorch_model\.bin does not exist"):
        MedClip(weights=checkpoint_path).fingerprint()
    with pytest.raises(ModelError, match=r"no pytorch_model\.bin"):
        MedClip(weights=tmp_path).fingerprint()
    checkpoint_path.touch()
    (tmp_path / checkpoint_path.name).touch()
    with pytest.raises(ModelError, match=r"2 checkpoints.*release/pytorch_model\.bin"):
        MedClip(weights=tmp_path).fingerprint()


def test_build_reports_keys_by_checkpoint_name(checkpoint_path):
    state_dict = build_zero_checkpoint("medclip-vit")
    block_prefix = "vision_model.model.encoder.layers.2.blocks.3"
    missing_key = f"{block_prefix}.intermediate.dense.weight"
    unexpected_key = f"{block_prefix}.mlp.fc1.weight"
    state_dict[unexpected_key] = state_dict.pop(missing_key)
    torch.save(state_dict, checkpoint_path)
    with pytest.raises(ModelError) as error:
        MedClip(weights=checkpoint_path).build()
    assert_reports_keys(error.value, missing_key, unexpected_key)


@pytest.mark.parametrize(
    ("checkpoint_variant", "variant", "suggested_backbone"),
    [("vit", "resnet", "medclip"), ("resnet", "vit", "medclip-resnet")],
)
def test_build_rejects_checkpoint_of_other_variant(
    checkpoint_path, checkpoint_variant, variant, suggested_backbone
):
    torch.save(build_zero_checkpoint(f"medclip-{checkpoint_variant}"), checkpoint_path)
    with pytest.raises(ModelError, match=rf"variant={variant}.* {suggested_backbone}\.$"):
        MedClip(variant=variant, weights=checkpoint_path).build()


def test_model_loads_without_tokenizer_or_buffers_and_clamps_scale(tmp_path, checkpoint_path):
    state_dict = {
        key: tensor
        for key, tensor in build_zero_checkpoint("medclip-vit").items()
        if not key.endswith(("position_ids", "relative_position_index"))
    }
    torch.save(state_dict | {"logit_scale": torch.tensor(9.0)}, checkpoint_path)
    medclip = MedClip(weights=checkpoint_path, tokenizer=str(tmp_path / "absent"))
    assert medclip.fingerprint()
    pixels = medclip.prepare(Image.new("RGB", (50, 40)))
    assert medclip.encode_images([pixels])["pooled"].shape == (1, 512)
    assert medclip.logit_scale() == pytest.approx(math.exp(4.6052))
    with pytest.raises(ModelError, match="absent"):
        medclip.text_fingerprint()


def test_text_fingerprint_rejects_uncased_vocabulary(tmp_path):
    medclip = MedClip(tokenizer=write_vocabulary(tmp_path / "vocab.txt", 30522, 101))
    with pytest.raises(ModelError, match=r"got 30522 tokens.*bert-base-cased"):
        medclip.text_fingerprint()


def test_fingerprints_import_no_model_library(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"weights")
    write_vocabulary(tmp_path / "vocab.txt", 28996, 101)
    script = (
        "import pathlib, sys; from vlbench_medclip.backbone import MedClip;"
        "medclip = MedClip(weights=pathlib.Path(), tokenizer='.'); medclip.fingerprint();"
        "medclip.text_fingerprint(); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"set()\n"
