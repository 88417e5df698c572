"""MedCLIP compared with the authors' code, on synthetic checkpoints in the released format."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from tests.plugins.oracles import (
    assert_close,
    build_zero_shot_episode,
    compute_pixel_statistics,
    create_temporary_checkpoint,
    load_expected_outputs,
    prepare_reference_images,
)
from vlbench import Inputs, unit
from vlbench.testing import assert_conforms
from vlbench_medclip import vlbench_backbones
from vlbench_medclip.backbone import MedClip


@pytest.fixture(scope="module", params=["vit", "resnet"])
def medclip(request, tmp_path_factory):
    variant = request.param
    weights_directory = tmp_path_factory.mktemp("medclip")
    with create_temporary_checkpoint(f"medclip-{variant}", weights_directory / "pytorch_model.bin"):
        yield MedClip(variant=variant, weights=weights_directory)


@pytest.fixture(scope="module")
def expected(medclip):
    return load_expected_outputs(f"medclip-{medclip.variant}")


@pytest.fixture(scope="module")
def image_features(medclip, expected):
    return medclip.encode_images(list(prepare_reference_images(medclip, expected)))["pooled"]


@pytest.mark.parametrize(("resize", "key_suffix"), [("bicubic", ""), ("bilinear", "_bilinear")])
def test_prepare_matches_oracle(medclip, expected, resize, key_suffix):
    pixels = prepare_reference_images(replace(medclip, resize=resize), expected)
    assert_close(pixels[:, 0, 3::7, 3::7], expected[f"pixel_sample{key_suffix}"])
    assert_close(compute_pixel_statistics(pixels), expected[f"pixel_stats{key_suffix}"])


def test_image_features_match_oracle(expected, image_features):
    assert_close(image_features, expected["image_projected"])


def test_batched_image_features_match_oracle(medclip, expected):
    """The CPU engine encodes one image at a time, so this covers the batching used on a GPU."""
    batch = prepare_reference_images(medclip, expected)
    features = medclip.engine.call(lambda *args: medclip.forward_images(*args)["pooled"], batch)
    assert_close(features, expected["image_projected"])


def test_token_ids_match_oracle(medclip, expected):
    token_ids, attention_mask = medclip.vocabulary.encode(expected["prompts"].tolist(), 77)
    assert token_ids.tolist() == expected["input_ids"].tolist()
    assert attention_mask.tolist() == expected["attention_mask"].tolist()


def test_text_features_and_logits_match_oracle(medclip, expected, image_features):
    text_features = medclip.encode_texts(expected["prompts"].tolist())
    assert_close(text_features, expected["text_projected"])
    logits = medclip.logit_scale() * unit(image_features) @ unit(text_features).T
    assert_close(logits, expected["logits"])


def test_single_prompt_is_pooled_without_padding(medclip, expected):
    text_features = medclip.encode_texts(expected["prompts"][:1].tolist())
    assert_close(unit(text_features), expected["text_embedding_alone"][:1])


def test_text_batches_have_equal_padded_length(medclip, expected, monkeypatch):
    monkeypatch.setattr("vlbench_medclip.network._TEXT_BATCH_SIZE", 2)
    assert_close(medclip.encode_texts(expected["prompts"].tolist()), expected["text_projected"])


def test_zero_shot_ensembles_match_oracle(medclip, expected, image_features):
    prompt_pools = expected["class_prompts"].tolist()
    episode = build_zero_shot_episode(medclip, expected["class_names"], prompt_pools)
    for ensemble in ("mean", "max"):
        scores = medclip.score(Inputs(pooled=image_features), episode, ensemble)
        expected_logits = expected[f"class_logits_{ensemble}"]
        assert_close(np.log(scores), np.log(softmax(expected_logits, axis=1)))


@pytest.mark.parametrize("medclip", ["resnet"], indirect=True)
def test_pooler_text_features_match_oracle(medclip, expected, monkeypatch):
    monkeypatch.setattr(medclip, "text_pooling", "pooler")
    text_features = medclip.encode_texts(expected["prompts"].tolist())
    assert_close(unit(text_features), expected["text_embedding_pooler"])


def test_medclip_passes_conformance_checks(medclip):
    (spec,) = (spec for spec in vlbench_backbones() if spec.params["variant"] == medclip.variant)
    assert_conforms(replace(spec, target=medclip))
