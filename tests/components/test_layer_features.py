"""`features=layers`, which gives intermediate layers to adapters that read pooled features."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

import vlbench
from tests import fakes
from tests.commands.test_base_to_novel import TextShiftAdapter, write_dataset
from tests.plugins.adapters.synthetic import SyntheticTask
from vlbench import ConfigError, Inputs, Spec
from vlbench.components.layer_features import get_layer_transform
from vlbench.registry.component_config import parse_component_configs
from vlbench.registry.discovery import Registry
from vlbench.registry.instantiation import instantiate_component
from vlbench.testing import assert_conforms, synthetic_data

LAYERS = {"features": "layers"}
APPENDED_WIDTH = 2 * 48

PLUGIN_SOURCE = '''
import numpy as np
import vlbench
from tests import fakes

class LayerBackbone(fakes.PixelBackbone):
    """Only the layers have the pixels. The pooled features are noise that depends on the image."""

    def encode_images(self, images, tokens=False):
        pixels = np.stack(images)
        pooled = 1 + np.sin(1e4 * pixels.astype(float))
        return {"pooled": pooled, "layers": pixels.reshape(-1, 2, 18)}

@vlbench.hookimpl
def vlbench_backbones():
    yield vlbench.Spec("layered", LayerBackbone, provides=("pooled", "layers", "text"))
'''


@pytest.fixture
def options(tmp_path):
    """The options that select a backbone whose class signal is only in its layers."""
    plugin_path = tmp_path / "layered.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    return {"backbones": "layered", "plugins": [fakes.PLUGIN_PATH, plugin_path]}


@pytest.fixture
def episode():
    task = SyntheticTask(layer_signals=(0.5, 0.5))
    return replace(task.sample_episode(3), unlabelled=task.sample_unlabeled(20))


def create_instance(component):
    (config,) = parse_component_configs(component)
    return instantiate_component(Registry([fakes.PLUGIN_PATH]), "adapter", config)


def test_third_party_adapter_learns_from_layers(run_benchmark, options):
    board = run_benchmark(adapters=["means", "means:features=layers"], shots="all", **options)
    rows = {row["adapter"]: row for row in board.rows}
    assert rows["means"]["auc"] < 0.7
    assert rows["means:features=layers"]["auc"] > 0.8
    assert rows["means:features=layers"]["marks"] == "layers; unlabelled; variant"


def test_layers_have_three_times_the_variance_of_pooled_features(episode):
    original = episode.unlabelled.pooled
    transformed = get_layer_transform(episode).transform_inputs(episode.unlabelled, ()).pooled
    pooled, layers = np.split(normalize(transformed), [original.shape[1]], axis=1)
    np.testing.assert_array_equal(transformed[:, : original.shape[1]], original)
    assert layers.var(axis=0).sum() / pooled.var(axis=0).sum() == pytest.approx(3, rel=0.01)


def test_zero_shot_logits_are_preserved(episode):
    def compute_logits(episode):
        texts = np.concatenate(episode.prompts.features)
        return episode.scale * cosine_similarity(episode.train.pooled, texts)

    transformed = get_layer_transform(episode).transform_episode(episode, ("pooled", "text"))
    np.testing.assert_allclose(compute_logits(transformed), compute_logits(episode), atol=1e-3)


def test_scorer_and_negative_prompts_accept_transformed_features():
    input_types = {"pooled", "layers", "unlabelled", "scores"}
    episode = synthetic_data.create_episode(input_types, 4, True, 1)
    transformed = get_layer_transform(episode).transform_episode(episode, ("pooled", "scores"))
    expected = episode.scorer(episode.train, "mean")
    np.testing.assert_allclose(transformed.scorer(transformed.train, "mean"), expected, atol=1e-6)
    assert transformed.prompts.negatives.means().shape[1] == transformed.train.pooled.shape[1]
    assert len(transformed.unlabelled) == len(transformed.train.layers) == 0


def test_transformed_image_is_identical_in_every_batch(episode):
    transform, batch = get_layer_transform(episode), episode.unlabelled
    single_image = Inputs(pooled=batch.pooled[7:8], layers=batch.layers[7:8])
    np.testing.assert_array_equal(
        transform.transform_inputs(single_image, ()).pooled,
        transform.transform_inputs(batch, ()).pooled[7:8],
    )


@pytest.mark.parametrize("name", ["gda", "clap", "label-spreading", "logistic-regression"])
def test_published_adapter_with_layers_conforms(name):
    assert_conforms(f"{name}:features=layers")


def test_shap_selects_prompts_for_a_probe_on_layers(run_benchmark, options):
    adapter = f"cross-modal:{fakes.FAST_PROBE_PARAMS},features=layers"
    board = run_benchmark(adapters=adapter, selectors=["shap", "nearest"], shots=2, **options)
    assert not board.failures
    assert {row["selector"] for row in board.rows} >= {"shap", "nearest"}


def test_augmented_views_have_layers(run_benchmark, options):
    shapes = []

    @dataclass(frozen=True)
    class SpyAdapter(vlbench.AugmentingAdapter):
        def fit(self, episode):
            shapes.append((episode.views, *episode.train.pooled.shape))
            return fakes.ClassMeanAdapter().fit(episode)

    spec = Spec("spy", SpyAdapter(views=2), needs=("pooled", "validation"), params=LAYERS)
    run_benchmark(adapters=spec, shots=2, seeds=1, **options)
    assert shapes == [(2, 3 * 6, 36 + APPENDED_WIDTH)]


def test_predictor_transfers_to_novel_classes(run_benchmark, options, tmp_path):
    spec = Spec(
        "shift",
        TextShiftAdapter,
        needs=("pooled", "text"),
        provides=("novel-classes",),
        params=LAYERS,
    )
    dataset = write_dataset(tmp_path / "five")
    board = run_benchmark(dataset=dataset, adapters=spec, base_to_novel=True, shots=2, **options)
    assert not board.failures
    assert "novel" in {row["test_set"] for row in board.rows}


def test_saved_classifier_includes_the_transform(scans, options, tmp_path):
    plugins, directory = options["plugins"], tmp_path / "classifier"
    method = {"backbone": "layered", "adapter": "proker:features=layers"}
    vlbench.fit(scans, directory, plugins=plugins, progress=False, **method)
    new_images = fakes.write_scans(tmp_path / "new", seed=1)
    predictions = vlbench.predict(directory, new_images, plugins=plugins, progress=False)
    pairs = zip(predictions.paths, predictions.predicted, strict=True)
    assert np.mean([class_name in path for path, (class_name,) in pairs]) > 0.6
    assert "intermediate layers" in (directory / "model-card.md").read_text()


def test_only_layers_changes_label_and_key():
    default, pooled, layers = map(
        create_instance, ["gda", "gda:features=pooled", "gda:features=layers"]
    )
    assert (pooled.label, pooled.key, pooled.params) == ("gda", default.key, default.params)
    assert layers.label == layers.to_config_string() == "gda:features=layers"
    assert layers.key != default.key


def test_adapter_keeps_its_own_features_parameter():
    @dataclass(frozen=True)
    class OwnParameterAdapter(fakes.ClassMeanAdapter):
        features: str = "all"

    instance = create_instance(Spec("own", OwnParameterAdapter, params=LAYERS))
    assert instance.component == OwnParameterAdapter(features="layers")


@pytest.mark.parametrize(
    "component",
    [
        "auto:features=layers",
        "coop:features=layers",
        "zero-shot:features=layers",
        "gda:features=tokens",
    ],
)
def test_inapplicable_features_are_rejected(component):
    with pytest.raises(ConfigError, match=component.partition(":")[2]):
        create_instance(component)


def test_backbone_without_layers_is_rejected(run_benchmark):
    with pytest.raises(ConfigError, match=r"intermediate layers.*'pixels'"):
        run_benchmark(adapters="means:features=layers")
