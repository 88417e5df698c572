"""Tests of component instantiation, labels and keys."""

from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn

import vlbench
from tests import fakes
from vlbench import ConfigError, PluginError, Runtime, Spec
from vlbench.registry.component_config import parse_component_configs
from vlbench.registry.discovery import Registry
from vlbench.registry.instantiation import instantiate_component


def create_instance(kind, component):
    (config,) = parse_component_configs(component)
    return instantiate_component(Registry(), kind, config)


def resize_image(image):
    return np.asarray(image.resize((4, 4)), np.float32)


class FlattenBackbone(vlbench.TorchBackbone):
    def build(self):
        return nn.Flatten()

    def forward_images(self, model, pixels):
        return {"pooled": model(pixels)}


class FlattenModule(vlbench.TorchModule):
    def __init__(self, start_dim: int = 1):
        super().__init__(nn.Flatten(start_dim), resize_image)


@pytest.mark.parametrize(
    ("config_string", "expected_pattern"),
    [
        ("linear-prob", "'linear-prob'.*'linear-probe'"),
        ("linear-probe:step=5", "'step'.*rates, decays.*'steps'"),
        ("linear-probe:100", "linear-probe:KEY=VALUE"),
        ("linear-probe:steps=many", "steps=many.*integer"),
        ("linear-probe:steps=0", "steps=0.*greater than 0"),
        ("linear-probe:rates=nan", "rates=nan.*finite"),
        ("cross-modal:init=txt", "init=txt.*'random' or 'text'"),
        ("cross-modal:batch_sizes=1", "'cross-modal'.*batch"),
    ],
)
def test_instantiation_rejects_invalid_name_or_parameter(config_string, expected_pattern):
    with pytest.raises(ConfigError, match=expected_pattern):
        create_instance("adapter", config_string)


@pytest.mark.parametrize(
    ("target", "offending_value"),
    [
        ("absent_module:Adapter", "absent_module"),
        (fakes.PixelBackbone, "PixelBackbone"),
        (vlbench.Adapter, "implement fit"),
    ],
)
def test_instantiation_rejects_invalid_target(target, offending_value):
    with pytest.raises(PluginError, match=offending_value):
        create_instance("adapter", Spec("invalid", target))


def test_equivalent_configs_have_same_label_and_key():
    from_string = create_instance(
        "adapter", "cross-modal:steps=5, rates=1e-3,1e-4, mix=none, batch-sizes=1,2,4,8,16"
    )
    from_table = create_instance(
        "adapter", {"name": "cross-modal", "rates": [[0.001, 0.0001]], "steps": 5}
    )
    assert from_string.label == from_table.label == "cross-modal:rates=0.001,0.0001,steps=5"
    assert from_string.key == from_table.key
    assert from_string.key == create_instance("adapter", from_string.label).key
    assert from_string.key != create_instance("adapter", "cross-modal").key


def test_instance_key_depends_on_attribute_values():
    def compute_key(delay_seconds):
        return create_instance("adapter", fakes.ClassMeanAdapter(delay_seconds)).key

    assert compute_key(0.0) == compute_key(0.0)
    assert compute_key(0.0) != compute_key(1.0)


def test_local_class_key_is_never_reused():
    @dataclass(frozen=True)
    class LocalAdapter(fakes.ClassMeanAdapter):
        pass

    first_key = create_instance("adapter", LocalAdapter()).key
    assert create_instance("adapter", LocalAdapter()).key != first_key


def test_instance_key_ignores_runtime_and_loaded_model():
    backbone = FlattenBackbone()
    initial_key = create_instance("backbone", backbone).key
    backbone.runtime = Runtime("cpu", threads=1)
    backbone.encode_images([np.ones((2, 2), np.float32)])
    assert create_instance("backbone", backbone).key == initial_key


def test_torch_module_is_identified_by_fingerprint():
    backbone = vlbench.TorchModule(nn.Flatten(), resize_image)
    instance = create_instance("backbone", backbone)
    assert instance.entry.code_hash == backbone.fingerprint()
    assert instance.params == {}
    assert instance.to_config_string() == "torch-module:from=python"
    with pytest.raises(ConfigError, match="'torch-module'"):
        create_instance("backbone", instance.to_config_string())


def test_torch_module_subclass_retains_its_parameters():
    spec = Spec("flatten", FlattenModule, params={"start_dim": -3})
    instance = create_instance("backbone", spec)
    assert instance.params == {"start_dim": -3}
    assert instance.to_config_string() == "flatten"
