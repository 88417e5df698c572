"""`TransformersModel`, compared with direct calls to transformers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import vlbench
from tests.plugins.hub.helpers import (
    RGB_IMAGES,
    SPECIAL_TOKEN_LINES,
    TEXTS,
    TINY_TRANSFORMER_CONFIG,
    encode_images,
    prepare_images,
)
from vlbench import ModelError, Runtime, VlbenchError, unit
from vlbench.testing import assert_conforms
from vlbench_hub.transformers_models import TransformersModel

VISION_CONFIG = TINY_TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 8}


def save_model(model, model_directory):
    """Save `model` with a 32 px image processor, and return that processor's batch of images."""
    model.eval().save_pretrained(model_directory)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(model_directory)
    return processor(RGB_IMAGES, return_tensors="pt")


@torch.no_grad()
def test_local_dual_encoder_matches_clip_logits(tmp_path, monkeypatch):
    token_config = {"vocab_size": 8, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    config = transformers.CLIPConfig(
        text_config=TINY_TRANSFORMER_CONFIG | token_config, vision_config=VISION_CONFIG
    )
    model = transformers.CLIPModel(config)
    image_batch = save_model(model, tmp_path)
    backbone = TransformersModel(str(tmp_path))
    with pytest.raises(ModelError, match="no tokenizer"):
        backbone.text_fingerprint()

    (tmp_path / "vocab.txt").write_text(SPECIAL_TOKEN_LINES + "a\nb\nc")
    tokenizer = transformers.BertTokenizer(
        str(tmp_path / "vocab.txt"), model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained(tmp_path)
    text_batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected_logits = model(**image_batch, **text_batch).logits_per_image
    similarities = unit(encode_images(backbone)["pooled"]) @ unit(backbone.encode_texts(TEXTS)).T
    np.testing.assert_allclose(backbone.logit_scale() * similarities, expected_logits, atol=1e-4)
    assert_conforms(f"hf:model={tmp_path}")

    monkeypatch.setattr(Runtime, "torch_dtype", lambda _: torch.bfloat16)
    assert TransformersModel(str(tmp_path)).logit_scale() == model.logit_scale.exp().item()


@torch.no_grad()
def test_checkpoint_without_pooler_uses_class_token(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG))
    expected_tokens = model.vit(**save_model(model, tmp_path)).last_hidden_state
    features = encode_images(TransformersModel(str(tmp_path)), tokens=True)
    np.testing.assert_allclose(features["pooled"], expected_tokens[:, 0], atol=1e-5)
    np.testing.assert_allclose(features["tokens"], expected_tokens, atol=1e-5)
    with pytest.raises(VlbenchError, match=r"zero-shot.*text"):
        vlbench.run(dataset="digits", backbones=f"hf:model={tmp_path}", adapters="zero-shot")


@pytest.mark.parametrize(
    "config",
    [
        transformers.ViTConfig(**VISION_CONFIG),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1]),
    ],
)
@torch.no_grad()
def test_layer_features_match_pooled_hidden_states(tmp_path, config):
    model = transformers.AutoModel.from_config(config)
    output = model(**save_model(model, tmp_path), output_hidden_states=True)
    backbone = TransformersModel(str(tmp_path))
    backbone.runtime = Runtime(threads=2)
    expected_pooled = encode_images(backbone)["pooled"]
    features = backbone.encode_kinds(prepare_images(backbone) * 8, ["layers"])
    np.testing.assert_array_equal(features["pooled"], np.tile(expected_pooled, (8, 1)))

    features_by_block = np.split(features["layers"], 2, axis=1)
    for block_features, hidden_state in zip(
        features_by_block, output.hidden_states[1:], strict=True
    ):
        feature_map = hidden_state
        if hidden_state.ndim == 3:
            feature_map = hidden_state[:, 1:].mT.unflatten(2, (4, 4))
        channel_count = feature_map.shape[1]
        margin = feature_map.shape[2] // 4
        center_crop = feature_map[..., margin:-margin, margin:-margin]
        statistics = [
            feature_map.mean((2, 3)),
            center_crop.mean((2, 3)),
            feature_map.std((2, 3), correction=0),
        ]
        expected = torch.stack(statistics, 1).repeat(8, 1, 1)
        np.testing.assert_allclose(block_features[..., :channel_count], expected, atol=1e-5)
        assert not block_features[..., channel_count:].any()


def test_build_rejects_missing_weights(tmp_path):
    save_model(transformers.ViTModel(transformers.ViTConfig(**VISION_CONFIG)), tmp_path)
    state_dict = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del state_dict["layernorm.bias"]
    safetensors.torch.save_file(state_dict, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"layernorm\.bias"):
        TransformersModel(str(tmp_path)).build()


def test_build_rejects_unexpected_weights(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG))
    save_model(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(ModelError, match=r"16 unexpected .*layers?\.1\."):
        TransformersModel(str(tmp_path)).build()


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise ZeroDivisionError")
    backbone = TransformersModel(str(tmp_path))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        backbone.fingerprint()
    with pytest.raises(ValueError, match="trust_remote_code"):
        backbone.build()
    backbone.runtime = Runtime(trust_remote_code=True)
    with pytest.raises(ZeroDivisionError):
        backbone.build()
