"""`OpenClipModel`, compared with direct calls to open_clip."""

import json

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import transformers

from tests.plugins.hub.helpers import (
    IMAGES,
    SPECIAL_TOKEN_LINES,
    TEXTS,
    TINY_TRANSFORMER_CONFIG,
    encode_images,
)
from vlbench import ConfigError, ModelError, Runtime
from vlbench.testing import assert_conforms
from vlbench_hub.open_clip_models import OpenClipModel

MODEL_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2},
    "text_cfg": {"width": 16, "heads": 2, "layers": 1},
}


def transform_images(**transform_options):
    transform = open_clip.image_transform(32, is_train=False, **transform_options)
    return torch.stack([transform(image) for image in IMAGES])


@torch.no_grad()
def test_local_model_preserves_quick_gelu(tmp_path):
    config = MODEL_CONFIG | {"quick_gelu": True}
    model = open_clip.CLIP(**config).eval()
    standard_gelu_model = open_clip.CLIP(**MODEL_CONFIG, quick_gelu=False).eval()
    standard_gelu_model.load_state_dict(model.state_dict())
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    backbone = OpenClipModel(str(tmp_path))
    with pytest.raises(RuntimeError, match="pretrained"):
        backbone.build()

    safetensors.torch.save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    pixels = transform_images()
    image_features = encode_images(backbone)["pooled"]
    np.testing.assert_allclose(image_features, model.encode_image(pixels), atol=1e-5)
    assert not np.allclose(image_features, standard_gelu_model.encode_image(pixels), atol=1e-4)
    expected_text_features = model.encode_text(open_clip.tokenize(TEXTS))
    np.testing.assert_allclose(backbone.encode_texts(TEXTS), expected_text_features, atol=1e-5)
    assert_conforms(f"open-clip:model={tmp_path}")


def test_architecture_requires_pretrained_weights():
    with pytest.raises(ConfigError, match=r"ViT-B-32.*pretrained=TAG"):
        OpenClipModel("ViT-B-32").fingerprint()


def test_unknown_tag_error_lists_valid_tags():
    with pytest.raises(ConfigError, match=r"opnai.*openai"):
        OpenClipModel("ViT-B-32", "opnai").fingerprint()


@torch.no_grad()
def test_checkpoint_file_uses_adjacent_preprocessing_config(tmp_path, monkeypatch):
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", MODEL_CONFIG)
    model = open_clip.CLIP(**MODEL_CONFIG, quick_gelu=True).eval()
    checkpoint_path = str(tmp_path / "tuned.pt")
    torch.save(model.state_dict(), checkpoint_path)
    with pytest.raises(ModelError, match=r"tuned\.pt.*open_clip_config\.json"):
        OpenClipModel("tiny", checkpoint_path).fingerprint()

    config_path = tmp_path / "open_clip_config.json"
    config_path.write_text("{}")
    default_fingerprint = OpenClipModel("tiny", checkpoint_path).fingerprint()
    preprocessing = {
        "mean": [0.1] * 3,
        "std": [2] * 3,
        "interpolation": "bilinear",
        "resize_mode": "squash",
    }
    config = {"model_cfg": {"quick_gelu": True}, "preprocess_cfg": preprocessing}
    config_path.write_text(json.dumps(config))
    backbone = OpenClipModel("tiny", checkpoint_path)
    assert backbone.fingerprint() != default_fingerprint
    expected = model.encode_image(transform_images(**preprocessing))
    np.testing.assert_allclose(encode_images(backbone)["pooled"], expected, atol=1e-5)

    monkeypatch.setattr(Runtime, "torch_dtype", lambda _: torch.bfloat16)
    assert OpenClipModel("tiny", checkpoint_path).logit_scale() == model.logit_scale.exp().item()


@pytest.fixture
def bert_directory(tmp_path):
    """The snapshot of a text encoder repository, with a config and a vocabulary."""
    directory = tmp_path / "bert-commit"
    transformers.BertConfig(**TINY_TRANSFORMER_CONFIG, vocab_size=8).save_pretrained(directory)
    (directory / "vocab.txt").write_text(SPECIAL_TOKEN_LINES + "a\nb\nc")
    return directory


@pytest.fixture
def hub_model(tmp_path, monkeypatch, bert_directory):
    """The model lab/clip on a mock hub. Like BiomedCLIP, it refers to a second repository."""
    head_config = {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
    local_source = {"hf_model_name": str(bert_directory), "hf_model_pretrained": False}
    hub_source = {"hf_model_name": "lab/bert", "hf_tokenizer_name": "lab/bert", "context_length": 9}
    model = open_clip.CustomTextCLIP(**MODEL_CONFIG | {"text_cfg": head_config | local_source})
    clip_directory = tmp_path / "clip-commit"
    transformers.BertConfig(**TINY_TRANSFORMER_CONFIG).save_pretrained(clip_directory)
    config = {"model_cfg": MODEL_CONFIG | {"text_cfg": head_config | hub_source}}
    (clip_directory / "open_clip_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), clip_directory / "open_clip_model.safetensors")
    snapshots = {"lab/bert": bert_directory, "lab/clip": clip_directory}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda hub_id, **_: snapshots[hub_id])
    return model.eval()


@torch.no_grad()
def test_external_text_encoder_is_cached_and_fingerprinted(hub_model, bert_directory, monkeypatch):
    backbone = OpenClipModel("lab/clip")
    fingerprint = backbone.fingerprint()
    text_fingerprint = backbone.text_fingerprint()
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    token_ids = torch.tensor([[2, 5, 3, 0, 0, 0, 0, 0, 0], [2, 5, 6, 7, 6, 5, 3, 0, 0]])
    text_features = OpenClipModel("lab/clip").encode_texts(TEXTS)
    np.testing.assert_allclose(text_features, hub_model.encode_text(token_ids), atol=1e-5)

    (bert_directory / "vocab.txt").write_text(SPECIAL_TOKEN_LINES + "c\nb\na\n")
    reloaded_backbone = OpenClipModel("lab/clip")
    assert reloaded_backbone.fingerprint() == fingerprint
    assert reloaded_backbone.text_fingerprint() != text_fingerprint


@pytest.mark.usefixtures("hub_model")
def test_tokenizer_rejects_empty_or_missing_vocabulary(bert_directory):
    (bert_directory / "vocab.txt").write_text(SPECIAL_TOKEN_LINES)
    with pytest.raises(ModelError, match=r"lab/clip.*empty vocabulary"):
        OpenClipModel("lab/clip").encode_texts(TEXTS)
    (bert_directory / "vocab.txt").unlink()
    with pytest.raises(ModelError, match=r"no tokenizer.*lab/bert"):
        OpenClipModel("lab/clip").text_fingerprint()
