import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.plugins.berthop.tiny_models import create_episode, create_examples, save_tiny_bert
from vlbench import ModelError, Runtime
from vlbench_berthop import vlbench_adapters
from vlbench_berthop.adapter import BertHop
from vlbench_berthop.network import BertHopNetwork

SPECS = {spec.name: spec for spec in vlbench_adapters()}


@pytest.fixture
def adapter(bert_path):
    """An adapter that trains for one epoch."""
    return BertHop(init=bert_path, epochs=1, min_steps=0)


@pytest.mark.parametrize(
    ("inputs", "multilabel"), [("report", True), ("image", True), ("both", False)]
)
def test_fit_learns_synthetic_findings(bert_path, inputs, multilabel):
    adapter = BertHop(init=bert_path, inputs=inputs, epochs=20, lr=3e-3, new_lr=3e-3)
    test_set = create_examples(80, seed=1, multilabel=multilabel)
    probabilities = adapter.fit(create_episode(multilabel=multilabel)).predict(test_set)
    assert roc_auc_score(test_set.targets, probabilities) > 0.95
    assert np.allclose(probabilities.sum(axis=1), 1) != multilabel


@pytest.mark.parametrize(
    ("inputs", "required_inputs"),
    [("both", ("tokens", "report")), ("report", ("report",)), ("image", ("tokens",))],
)
def test_predictions_depend_only_on_declared_inputs(adapter, inputs, required_inputs):
    adapter = replace(adapter, inputs=inputs)
    assert adapter.describe(SPECS["berthop"]).needs == required_inputs
    predictor = adapter.fit(create_episode(16))
    test_set = create_examples(5, seed=1)
    replacement_set = create_examples(5, seed=2)
    for input_type, field_name in (("tokens", "tokens"), ("report", "reports")):
        modified_set = replace(test_set, **{field_name: getattr(replacement_set, field_name)})
        is_unchanged = np.array_equal(predictor.predict(modified_set), predictor.predict(test_set))
        assert is_unchanged == (input_type not in required_inputs)


def test_prediction_is_independent_of_batch(adapter):
    predictor = adapter.fit(create_episode(16))
    test_set = create_examples(20, seed=1)
    single_sample = replace(
        test_set,
        pooled=test_set.pooled[17:18],
        tokens=test_set.tokens[17:18],
        reports=test_set.reports[17:18],
    )
    expected = predictor.predict(test_set)[17]
    np.testing.assert_allclose(predictor.predict(single_sample)[0], expected, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_interrupted_fit_resumes_with_identical_result(bert_path, tmp_path, monkeypatch, optimizer):
    adapter = BertHop(init=bert_path, epochs=3, min_steps=8, optimizer=optimizer)
    test_set = create_examples(8, seed=1)
    expected = adapter.fit(create_episode(32))
    step_count = 0

    def interrupt_sixth_step(*_):
        nonlocal step_count
        step_count += 1
        if step_count == 6:
            raise KeyboardInterrupt

    # Each step takes 100 seconds on this clock, so each step saves a checkpoint.
    monkeypatch.setattr(time, "monotonic", lambda: 100 * step_count)
    episode = create_episode(32, workdir=tmp_path / "work")
    with register_optimizer_step_pre_hook(interrupt_sixth_step):
        with pytest.raises(KeyboardInterrupt):
            adapter.fit(episode)
        resumed = adapter.fit(episode)
    assert step_count == 6 + 3
    assert np.array_equal(resumed.predict(test_set), expected.predict(test_set))
    assert resumed.settings == expected.settings


@pytest.mark.parametrize(
    ("sample_count", "expected"), [(3, 64), (94, 11), (241, 4), (291, 4), (2912, 4)]
)
def test_count_epochs_reaches_min_steps(sample_count, expected):
    assert BertHop().count_epochs(sample_count) == expected


@pytest.mark.parametrize(
    ("epochs", "expected_fractions", "tolerance"),
    [(2, [0.375, 0.375, 0.25], 0.08), (8, [0, 0, 1], 0)],
)
def test_modality_dropout_applies_only_with_added_epochs(
    bert_path, epochs, expected_fractions, tolerance
):
    sample_modalities = []

    def record_modalities(module, arguments):
        if isinstance(module, BertHopNetwork):
            token_ids, _, image_mask = arguments
            has_report = [len(sequence) > 2 for sequence in token_ids]
            sample_modalities.extend(zip(has_report, image_mask, strict=True))

    with register_module_forward_pre_hook(record_modalities):
        BertHop(init=bert_path, epochs=epochs, min_steps=16).fit(create_episode(32))
    fractions = [
        sample_modalities.count(modalities) / 256
        for modalities in ((True, False), (False, True), (True, True))
    ]
    assert sum(fractions) == 1
    assert fractions == pytest.approx(expected_fractions, abs=tolerance)


def test_masked_image_gives_report_only_logits(adapter):
    predictor = adapter.fit(create_episode(16))
    network = predictor.network.eval()
    token_ids = [predictor.tokenizer.encode("effusion").ids] * 2
    visual_tokens = torch.tensor(create_examples(2, seed=1).tokens)
    logits = network(token_ids, visual_tokens, [False, True])
    network.visual = None
    report_only_logits = network(token_ids, None)
    assert torch.isclose(logits, report_only_logits, atol=1e-6).all(1).tolist() == [True, False]


def test_fit_depends_on_episode_seed_not_global_rng(adapter):
    test_set = create_examples(4, seed=1)
    expected = adapter.fit(create_episode(16)).predict(test_set)
    rng_state = torch.manual_seed(5).get_state()
    assert np.array_equal(adapter.fit(create_episode(16)).predict(test_set), expected)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not np.array_equal(adapter.fit(create_episode(16, seed=1)).predict(test_set), expected)


@pytest.mark.parametrize("architecture", ["BertModel", "VisualBertModel"])
def test_restore_does_not_require_pretrained_checkpoint(tmp_path, architecture):
    adapter = BertHop(init=save_tiny_bert(tmp_path, architecture), epochs=1, min_steps=0)
    predictor = adapter.fit(create_episode(16))
    state = {
        key: value if isinstance(value, np.ndarray) else json.loads(json.dumps(value))
        for key, value in predictor.state().items()
    }
    assert tmp_path.name not in str(state["config"])
    restored = BertHop(init="./missing").restore(state)
    test_set = create_examples(4, seed=1)
    np.testing.assert_allclose(restored.predict(test_set), predictor.predict(test_set), atol=1e-6)


@pytest.mark.parametrize(
    ("layers", "expected_is_trained"),
    [(1, [False, False, True]), (2, [False, True, True]), ("all", [True, True, True])],
)
def test_layers_selects_trained_modules(adapter, bert_path, layers, expected_is_trained):
    network = replace(adapter, layers=layers).fit(create_episode(16)).network
    pretrained = transformers.BertModel.from_pretrained(bert_path)
    final_modules = [network.words, *(layer.output.dense for layer in network.layers)]
    initial_modules = [
        pretrained.embeddings.word_embeddings,
        *(layer.output.dense for layer in pretrained.encoder.layer),
    ]
    is_trained = [
        not torch.equal(final_module.weight, initial_module.weight)
        for final_module, initial_module in zip(final_modules, initial_modules, strict=True)
    ]
    assert is_trained == expected_is_trained


def test_paper_preset_matches_reference_sgd_loop(tmp_path):
    """The reference trains `VisualBertModel` with one batch per epoch and no dropout."""
    model_path = save_tiny_bert(
        tmp_path,
        "VisualBertModel",
        visual_embedding_dim=6,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    preset = BertHop(init=model_path, **SPECS["berthop-paper"].params)
    assert (preset.epochs, preset.batch_size, preset.lr, preset.max_tokens) == (240, 18, 1e-5, 128)
    episode = create_episode(18)
    train_set = episode.train
    head = replace(preset, epochs=1, lr=1e-30, new_lr=1e-30).fit(episode).network.head
    probabilities = replace(preset, epochs=3, lr=0.05, new_lr=0.05).fit(episode).predict(train_set)

    model = transformers.VisualBertModel.from_pretrained(model_path)
    text_inputs = transformers.BertTokenizer.from_pretrained(model_path)(
        train_set.reports, padding="max_length", max_length=128, return_tensors="pt"
    )
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    for _ in range(4):
        outputs = model(**text_inputs, visual_embeds=torch.tensor(train_set.tokens))
        logits = head(outputs.pooler_output)
        optimizer.zero_grad()
        loss = torch.nn.BCEWithLogitsLoss()(logits, torch.tensor(train_set.targets))
        (3 * loss).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimizer.step()
    np.testing.assert_allclose(probabilities, logits.sigmoid().detach(), atol=1e-5)


def test_balanced_sampling_preserves_class_priors(bert_path):
    episode = create_episode(200)
    episode = replace(episode, train=replace(episode.train, reports=[""] * 200))
    adapter = BertHop(init=bert_path, inputs="report", balance=1, epochs=3, min_steps=0)
    probabilities = adapter.fit(episode).predict(episode.train)
    np.testing.assert_allclose(probabilities[0], episode.train.targets.mean(axis=0), atol=0.03)


def test_bfloat16_approximates_float32(adapter, monkeypatch):
    # torch has no public way to enable emulated bfloat16 on a CPU without native support.
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    test_set = create_examples(8, seed=1)
    float32_probabilities, bfloat16_probabilities = (
        adapter.fit(create_episode(16, runtime=Runtime("cpu", precision, 1))).predict(test_set)
        for precision in ("float32", "bf16")
    )
    assert 0 < np.abs(float32_probabilities - bfloat16_probabilities).max() < 0.02


def test_fit_raises_on_divergence(bert_path):
    episode = create_episode(16)
    episode.train.tokens[:] = 3e38
    with pytest.raises(ModelError, match="diverged"):
        BertHop(init=bert_path).fit(episode)
