"""KAD compared with the authors' code, on synthetic checkpoints in the released format."""

from dataclasses import replace

import numpy as np
import pytest

from tests.plugins.oracles import (
    assert_close,
    build_zero_shot_episode,
    compute_pixel_statistics,
    create_temporary_checkpoint,
    load_expected_outputs,
    prepare_reference_images,
)
from vlbench import Inputs
from vlbench.testing import assert_conforms
from vlbench_kad import vlbench_backbones
from vlbench_kad.backbone import Kad


@pytest.fixture(scope="module", params=[224, 512])
def kad(request, tmp_path_factory):
    resolution = request.param
    weights_directory = tmp_path_factory.mktemp("kad")
    checkpoint_path = weights_directory / f"KAD_{resolution}/best_valid.pt"
    with create_temporary_checkpoint(f"kad-{resolution}", checkpoint_path):
        # The oracle was computed with this vocabulary, which is wrong for the released weights.
        tokenizer = "google-bert/bert-base-uncased"
        yield Kad(resolution, weights_directory, tokenizer, check_vocabulary=False)


@pytest.fixture(scope="module")
def expected(kad):
    return load_expected_outputs(f"kad-{kad.resolution}")


@pytest.fixture(scope="module")
def image_features(kad, expected):
    return Inputs(**kad.encode_images(list(prepare_reference_images(kad, expected)), tokens=True))


def test_prepare_matches_oracle(kad, expected):
    pixels = prepare_reference_images(kad, expected)
    stride = kad.resolution // 32
    assert_close(pixels[:, :, 3::stride, 3::stride], expected["pixel_sample"])
    assert_close(compute_pixel_statistics(pixels), expected["pixel_stats"])


def test_image_features_match_oracle(expected, image_features):
    assert_close(image_features.pooled, expected["image_embedding"])
    assert_close(image_features.tokens[..., :8], expected["patch_sample"])


def test_text_features_match_oracle(kad, expected):
    prompts = expected["prompts"].tolist()
    token_ids, _ = kad.vocabulary.encode(prompts, 256)
    assert token_ids.tolist() == expected["input_ids"].tolist()
    assert_close(kad.encode_texts(prompts), expected["text_embedding"])


def test_query_network_logits_match_oracle(kad, expected, image_features):
    text_features = kad.encode_texts(expected["prompts"].tolist())
    logits = kad.engine.call(
        lambda network, *inputs: network.model(*inputs), image_features.tokens, text_features
    )
    assert_close(logits, expected["logits"])


def test_multilabel_scores_match_oracle_for_any_class_spelling(kad, expected, image_features):
    class_names = ["Atelectasis", "CARDIOMEGALY", "consolidation", "Edema", "Effusion"]
    episode = build_zero_shot_episode(kad, class_names, multilabel=True)
    assert_close(kad.score(image_features, episode, "mean"), expected["class_probabilities"])


def test_single_label_scores_condition_on_one_finding(kad, expected, image_features, monkeypatch):
    # Batches of two images and one image.
    monkeypatch.setattr("vlbench_kad.backbone._IMAGE_TOKENS_PER_BATCH", 512)
    episode = build_zero_shot_episode(kad, expected["class_names"])
    scores = kad.score(image_features, episode, "mean")
    marginals = expected["class_probabilities"].astype(np.float64)
    joint_probabilities = np.stack(
        [marginals[:, k] * np.delete(1 - marginals, k, 1).prod(1) for k in range(5)], axis=1
    )
    assert_close(scores, joint_probabilities / joint_probabilities.sum(axis=1, keepdims=True))
    assert scores.argmax(axis=1).tolist() == marginals.argmax(axis=1).tolist()


def test_prompt_queries_match_oracle(kad, expected, image_features, monkeypatch):
    monkeypatch.setattr(kad, "queries", "prompts")
    prompt_pools = [[prompt, prompt] for prompt in expected["prompts"].tolist()]
    episode = build_zero_shot_episode(kad, ["a", "b", "c"], prompt_pools, multilabel=True)
    assert_close(kad.score(image_features, episode, "mean"), expected["probabilities"])


@pytest.mark.parametrize("kad", [224], indirect=True)
def test_kad_passes_conformance_checks(kad):
    (spec,) = vlbench_backbones()
    assert_conforms(replace(spec, target=kad))
