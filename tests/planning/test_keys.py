"""Every input that affects a prediction is part of the key under which it is stored."""

import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vlbench
from tests import fakes
from vlbench.registry.component_config import parse_component_configs
from vlbench.registry.discovery import Registry
from vlbench.registry.instantiation import instantiate_component
from vlbench.results.store import ResultStore


@dataclass
class ShiftedBackbone(fakes.PixelBackbone):
    """A backbone that reads a file whose path is typed as a string."""

    shift_path: str = "shift.txt"

    def encode_images(self, images, tokens=False):
        shift = float(Path(self.shift_path).read_text())
        return super().encode_images([image + shift for image in images], tokens)


@dataclass(frozen=True)
class MultimodalPrototypeAdapter(vlbench.Adapter):
    """An adapter whose predictions depend on its training, validation and text inputs."""

    logit_scale: float = 30

    def fit(self, episode):
        class_sums = sum(
            examples.targets.T @ vlbench.unit(examples.pooled)
            for examples in (episode.train, episode.val)
        )
        text_means = episode.prompts.means() if episode.has_text else 0
        return vlbench.LinearPredictor(self.logit_scale * vlbench.unit(class_sums + text_means))


VALUES_BY_INPUT = {
    "shift": ["0", "1"],
    "weights": ["0", "2"],
    "scale": [30, 20],
    "needs": [("pooled",), ("pooled", "text"), ("pooled", "validation")],
    "prompt": ["a", "b"],
    "pixel": [0, 255],
    "label": ["edema", "normal"],
    "patient": ["alone", "secret-normal-3"],
    "val_shots": [None, 1],
    "equal_labels": [True, False],
    "test_fraction": [0.5, 0.4],
    "support": ["balanced", "realistic"],
}


def run_with_inputs(output_directory, manifest_path, inputs):
    """Run one episode with a value for each key of `VALUES_BY_INPUT`, and return its result."""
    Path("shift.txt").write_text(inputs["shift"])
    Path("w.txt").write_text(inputs["weights"])
    rows = fakes.read_rows(manifest_path)
    image_path = manifest_path.parent / rows[0]["path"]
    pixels = np.array(Image.open(image_path))
    pixels[:3] = inputs["pixel"]
    Image.fromarray(pixels).save(image_path)
    rows[0] |= {"label": inputs["label"], "patient_id": inputs["patient"]}
    fakes.write_rows(manifest_path, rows)
    shutil.rmtree(output_directory, ignore_errors=True)
    adapter = MultimodalPrototypeAdapter(inputs["scale"])
    vlbench.run(
        dataset=manifest_path,
        backbones=vlbench.Spec(
            "shifted",
            ShiftedBackbone,
            provides=("pooled", "text"),
            params={"weights": Path("w.txt")},
        ),
        adapters=vlbench.Spec("multimodal", adapter, needs=inputs["needs"]),
        prompts={name: [f"{inputs['prompt']} {name}"] for name in fakes.CLASSES},
        shots=2,
        seeds=1,
        val_shots=inputs["val_shots"],
        equal_labels=inputs["equal_labels"],
        test_fraction=inputs["test_fraction"],
        support=inputs["support"],
        baseline="none",
        out=output_directory,
        progress=False,
    )
    (result,) = ResultStore(output_directory / "results").read_all().results
    return result


def get_result_key(result):
    return result.header.setting, result.header.method.key


@pytest.mark.parametrize("varied_input", VALUES_BY_INPUT)
def test_equal_keys_imply_equal_predictions(tmp_path, monkeypatch, scans, cache, varied_input):
    monkeypatch.chdir(tmp_path)
    inputs = {
        input_name: random.Random(f"{varied_input} {input_name}").choice(values)
        for input_name, values in VALUES_BY_INPUT.items()
    }
    log_odds_by_key = {}
    for value in VALUES_BY_INPUT[varied_input]:
        inputs[varied_input] = value
        shutil.rmtree(cache)
        result = run_with_inputs(tmp_path / "out", scans, inputs)
        expected = log_odds_by_key.setdefault(get_result_key(result), result.log_odds)
        np.testing.assert_array_equal(result.log_odds, expected)
    repeated_result = run_with_inputs(tmp_path / "out", scans, inputs)
    assert get_result_key(repeated_result) == get_result_key(result)


@dataclass
class StringParameterBackbone(fakes.PixelBackbone):
    """A backbone with parameters that can hold a path, although their type is not `Path`."""

    string_value: str = ""
    tuple_value: tuple[str, ...] = ()
    untyped_value: object = None


def instantiate_backbone(parameters, *, is_preset=False):
    """Instantiate a backbone with `parameters` as its spec's presets, or as a user's overrides."""
    spec = vlbench.Spec("strings", StringParameterBackbone, params=parameters if is_preset else {})
    (config,) = parse_component_configs(spec)
    config = replace(config, params={} if is_preset else parameters)
    return instantiate_component(Registry(), "backbone", config)


@pytest.mark.parametrize("is_preset", [False, True])
@pytest.mark.parametrize(
    "parameter_name", ["weights", "string_value", "tuple_value", "untyped_value"]
)
@pytest.mark.parametrize("path_template", ["{}/model.pt", "model.pt", "./model.pt", "model"])
def test_component_key_depends_on_the_content_of_a_file_parameter(
    tmp_path, monkeypatch, is_preset, parameter_name, path_template
):
    monkeypatch.chdir(tmp_path)
    file_path = path_template.format(tmp_path)
    value = (file_path,) if parameter_name == "tuple_value" else file_path
    keys = set()
    for content in ("1", "2"):
        Path(file_path).write_text(content)
        backbone = instantiate_backbone({parameter_name: value}, is_preset=is_preset)
        keys.add(backbone.key)
        assert str(tmp_path) not in json.dumps([backbone.label, backbone.params])
    assert len(keys) == 2


def test_string_parameter_that_matches_a_directory_name_is_not_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mean").mkdir()
    backbone = instantiate_backbone({"string_value": "mean", "untyped_value": "."})
    assert backbone.component.string_value == "mean"
    assert backbone.to_config_string() == "strings:string_value=mean,untyped_value=."
