"""Comparison of each method's first 20 steps with its reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import vlbench
from tests.plugins.tuning.reference_implementations import ReferenceTrainer
from tests.plugins.tuning.tiny_models import MODEL_FACTORIES
from vlbench_tuning.partial_finetuning import PartialFineTuning
from vlbench_tuning.peft_methods import ClipLora, LayerNormTuning
from vlbench_tuning.prompt_learning import BiomedCoOp, CoOp, KgCoOp, ProGrad
from vlbench_tuning.schedules import sample_image_batches

pytestmark = pytest.mark.parametrize("model", list(MODEL_FACTORIES), indirect=True)
ALL_INDICES = np.arange(27)
STEP_COUNT = 20


@pytest.fixture
def episode(episodes):
    return episodes[0]


@pytest.fixture
def trainer(model, episode):
    pixels = torch.stack([model.preprocess_image(image.read()) for image in episode.train.images])
    with episode.runtime.torch_threads():
        yield ReferenceTrainer(model, episode.classes, pixels, episode.train.labels)


def assert_logits_match(actual_logits, expected_logits, initial_logits):
    """Assert agreement within 1e-4, and that training changed the logits by much more."""
    np.testing.assert_allclose(actual_logits, expected_logits, atol=1e-4, rtol=0)
    assert np.abs(np.asarray(expected_logits) - np.asarray(initial_logits)).max() > 5e-3


def assert_peft_matches_reference(adapter, episode, trainer, parameters):
    with torch.no_grad():
        initial_logits = trainer.compute_logits(ALL_INDICES)
    batches = sample_image_batches(episode, adapter.batch_size, STEP_COUNT)
    trainer.train_encoders(parameters, batches, lambda step: vlbench.seeded(episode, "step", step))
    with torch.no_grad():
        expected_logits = trainer.compute_logits(ALL_INDICES)
    actual_logits = adapter.fit(episode).decision_function(episode.train)
    assert_logits_match(actual_logits, expected_logits, initial_logits)


@pytest.mark.parametrize("adapter_class", [CoOp, KgCoOp, ProGrad, BiomedCoOp])
def test_prompt_learning_matches_reference(adapter_class, episode, trainer):
    predictor = adapter_class(epochs=10, batch_size=4).fit(episode)
    context = trainer.train_prompts(
        adapter_class.__name__.lower(),
        sample_image_batches(episode, 4, STEP_COUNT),
        epoch_count=10,
        prompt_pools=episode.prompts.texts,
    )
    np.testing.assert_allclose(predictor.context, context, atol=1e-5)
    assert_logits_match(
        predictor.decision_function(episode.train),
        expected_logits=trainer.compute_logits(ALL_INDICES, context),
        initial_logits=trainer.compute_logits(ALL_INDICES),
    )


def test_clip_lora_matches_reference(model, episode, trainer):
    adapter = ClipLora(steps=STEP_COUNT, batch_size=4)
    # The dropout masks agree only for SigLIP, whose prompts both implementations pad equally.
    is_siglip = model.context_offset == 0
    if not is_siglip:
        adapter = replace(adapter, dropout=0)
    initial_weights = replace(adapter, steps=0).fit(episode).tuned
    initial_lora_a = {name: matrix for name, matrix in initial_weights.items() if "lora_A" in name}
    assert len(initial_lora_a) == 3 * 2 * 2
    for matrix in initial_lora_a.values():
        assert 0.8 < np.abs(matrix).max() * matrix.shape[1] ** 0.5 <= 1
    parameters = trainer.add_lora(initial_lora_a, dropout=0.25 if is_siglip else 0)
    assert_peft_matches_reference(adapter, episode, trainer, parameters)


def test_layer_norm_tuning_matches_reference(episode, trainer):
    adapter = LayerNormTuning(steps=STEP_COUNT, batch_size=9)  # Two micro-batches per step.
    assert_peft_matches_reference(adapter, episode, trainer, trainer.get_layer_norm_parameters())


def test_partial_fine_tuning_matches_reference(model, episode, trainer):
    predictor = PartialFineTuning(steps=STEP_COUNT).fit(episode)
    initial_predictor = PartialFineTuning(steps=0).fit(episode)
    image_batches = sample_image_batches(episode, 4, STEP_COUNT)
    text_batches = vlbench.shuffled_batches(18, 4, STEP_COUNT, episode.rng("texts"))
    head = trainer.train_last_block(image_batches, episode.prompts.texts, text_batches)
    assert all(name.startswith(model.last_block_prefixes) for name in predictor.tuned)
    with torch.no_grad():
        expected_logits = trainer.encode_images(ALL_INDICES) @ head.T
    assert_logits_match(
        predictor.decision_function(episode.train),
        expected_logits,
        initial_logits=initial_predictor.decision_function(episode.train),
    )
