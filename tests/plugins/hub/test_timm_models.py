"""`TimmModel`, compared with direct calls to timm."""

import json
from functools import partial

import numpy as np
import pytest
import timm
import torch
from timm.layers import SwiGLUPacked
from torchvision import transforms

import vlbench
from tests.plugins.hub.helpers import RGB_IMAGES, encode_images, prepare_images
from vlbench import ConfigError, ModelError
from vlbench.testing import assert_conforms
from vlbench_hub.presets import PRESETS
from vlbench_hub.timm_models import TimmModel
from vlbench_hub.transformers_models import TransformersModel

TINY_VIT_ARGS = {"embed_dim": 48, "depth": 2, "num_heads": 2}
LAYER_SCALE_ARGS = {"init_values": 1e-5}
SWIGLU_ARGS = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
H_OPTIMUS_TRANSFORM = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
    ]
)


def save_model(model_directory, architecture, config_args, **model_card_args):
    """Create, save and return a random model. Only `config_args` are written to config.json."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, **config_args, **model_card_args).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):
            parameter.data.uniform_()
    config = {
        "architecture": architecture,
        "num_classes": model.num_classes,
        "model_args": config_args,
        "pretrained_cfg": model.pretrained_cfg,
    }
    (model_directory / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), model_directory / "pytorch_model.bin")
    return model


def transform_images(model, transform=None):
    if transform is None:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([transform(image) for image in RGB_IMAGES])


@torch.no_grad()
def test_resnet18_matches_timm():
    """Uses the released weights, which are downloaded once."""
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    pixels = transform_images(model)
    expected_pooled = model(pixels)
    feature_map = model.forward_features(pixels)
    backbone = TimmModel("timm/resnet18.a1_in1k")
    features = backbone.encode_kinds(prepare_images(backbone), ["tokens", "layers"])
    np.testing.assert_allclose(features["pooled"], expected_pooled, atol=1e-4, rtol=0)
    np.testing.assert_allclose(features["tokens"][:, 8], feature_map[:, :, 1, 1], atol=1e-4, rtol=0)
    assert any(
        np.allclose(layer_features, expected_pooled, atol=1e-4)
        for layer_features in features["layers"].swapaxes(0, 1)
    )
    assert_conforms("timm:model=timm/resnet18.a1_in1k")


@pytest.mark.parametrize("backbone_class", [TimmModel, TransformersModel])
@torch.no_grad()
def test_swin_feature_map_is_read_channels_last(tmp_path, backbone_class):
    config_args = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
    model = save_model(tmp_path, "swin_tiny_patch4_window7_224", config_args)
    expected_tokens = model.forward_features(transform_images(model)).reshape(2, 49, 64)
    features = encode_images(backbone_class(str(tmp_path)), tokens=True)
    np.testing.assert_allclose(features["tokens"], expected_tokens, atol=1e-4)


@pytest.mark.parametrize(
    "create_backbone",
    [TimmModel, partial(TimmModel, arguments="num_classes=0"), TransformersModel],
)
def test_build_rejects_unexpected_layer_scale_weights(tmp_path, create_backbone):
    save_model(tmp_path, "vit_large_patch16_224", TINY_VIT_ARGS, **LAYER_SCALE_ARGS)
    with pytest.raises(ModelError, match=r"blocks\.0\.ls1"):
        create_backbone(str(tmp_path)).build()


@pytest.mark.parametrize(
    ("preset_name", "architecture", "config_args", "model_card_args"),
    [
        ("uni", "vit_large_patch16_224", {}, LAYER_SCALE_ARGS),
        (
            "uni2-h",
            "vit_giant_patch14_224",
            {},
            LAYER_SCALE_ARGS
            | SWIGLU_ARGS
            | {"mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8},
        ),
        (
            "virchow2",
            "vit_huge_patch14_224",
            LAYER_SCALE_ARGS | {"reg_tokens": 4, "global_pool": ""},
            SWIGLU_ARGS,
        ),
        ("h-optimus", "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, LAYER_SCALE_ARGS),
    ],
)
@torch.no_grad()
def test_preset_matches_model_card_on_tiny_model(
    tmp_path, preset_name, architecture, config_args, model_card_args
):
    config_args = TINY_VIT_ARGS | {"num_classes": 0} | config_args
    model = save_model(tmp_path, architecture, config_args, **model_card_args)
    transform = H_OPTIMUS_TRANSFORM if preset_name == "h-optimus" else None
    expected = model(transform_images(model, transform))
    if preset_name == "virchow2":
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], dim=-1)
    params = next(spec.params for spec in PRESETS if spec.name == preset_name)
    size_arguments = " ".join(f"{name}={value}" for name, value in TINY_VIT_ARGS.items())
    overrides = {"model": str(tmp_path), "arguments": f"{params['arguments']} {size_arguments}"}
    backbone = TimmModel(**params | overrides)
    np.testing.assert_allclose(encode_images(backbone)["pooled"], expected, atol=1e-4)


def test_preset_loads_from_local_directory(tmp_path):
    save_model(tmp_path, "vit_large_patch16_224", TINY_VIT_ARGS, **LAYER_SCALE_ARGS)
    preset_config = f"uni:model={tmp_path}"
    explicit_config = f"timm:model={tmp_path},arguments=init_values=1e-5 dynamic_img_size=True"
    assert_conforms(preset_config)
    np.testing.assert_array_equal(
        vlbench.encode("digits:per_class=1", preset_config).features,
        vlbench.encode("digits:per_class=1", explicit_config).features,
    )


def test_fingerprint_rejects_hub_id_without_owner():
    with pytest.raises(ConfigError, match=r"model=resnet18\.a1_in1k"):
        TimmModel("resnet18.a1_in1k").fingerprint()


def test_fingerprint_rejects_directory_without_config(tmp_path):
    with pytest.raises(ModelError, match=r"config\.json.*architecture"):
        TimmModel(str(tmp_path)).fingerprint()


@pytest.mark.parametrize(
    ("params", "error_type", "pattern"),
    [
        ({"pooling": "first"}, ConfigError, "pooling=first"),
        ({"arguments": "mlp_layer=Nonsense"}, ModelError, "Nonsense"),
        ({"arguments": "init_values = 1"}, ConfigError, "'init_values'.*NAME=VALUE"),
    ],
)
def test_build_rejects_invalid_parameters(tmp_path, params, error_type, pattern):
    save_model(tmp_path, "test_resnet", {})
    with pytest.raises(error_type, match=pattern):
        TimmModel(str(tmp_path), **params).build()
