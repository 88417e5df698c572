import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.plugins.berthop.tiny_models import BERT_CONFIG, VOCABULARY, save_tiny_bert
from vlbench import ConfigError, ModelError
from vlbench_berthop import network as network_module
from vlbench_berthop.adapter import BertHop
from vlbench_berthop.network import BertHopNetwork
from vlbench_berthop.pretrained import load_pretrained

TOKEN_IDS = [[2, 5, 9, 11, 7, 3], [2, 3], [2, *range(5, 20), 3]]


def create_padded_inputs(length=24):
    input_ids = torch.tensor([sequence + [0] * (length - len(sequence)) for sequence in TOKEN_IDS])
    return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long()}


def load_network_and_tokenizer(directory, visual_width=0, max_tokens=128):
    model_directory, tokenizer_directory = BertHop(init=str(directory)).resolve_directories()
    return load_pretrained(
        model_directory,
        tokenizer_directory,
        max_tokens=max_tokens,
        class_count=3,
        visual_width=visual_width,
    )


def compute_report_features(directory):
    network, _ = load_network_and_tokenizer(directory)
    return network.eval().compute_pooled_output(TOKEN_IDS, None)


def update_config(directory, **overrides):
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))


def test_output_and_gradients_match_visualbert():
    torch.manual_seed(0)
    config = transformers.VisualBertConfig(**BERT_CONFIG, visual_embedding_dim=2048)
    reference_model = transformers.VisualBertModel(config).eval()
    visual_tokens = torch.randn(3, 15, 2048)
    ones = torch.ones(3, 15, dtype=torch.long)
    expected = reference_model(
        **create_padded_inputs(),
        visual_embeds=visual_tokens,
        visual_token_type_ids=ones,
        visual_attention_mask=ones,
    ).pooler_output
    network = BertHopNetwork(reference_model, class_count=3, visual_width=2048).eval()
    actual = network.compute_pooled_output(TOKEN_IDS, visual_tokens)
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=0)

    parameters = [
        network.words.weight,
        network.visual.projection.weight,
        *network.layers.parameters(),
    ]
    actual_gradients = torch.autograd.grad(actual.square().sum(), parameters)
    expected_gradients = torch.autograd.grad(expected.square().sum(), parameters)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_unfused_attention_dropout_matches_fused(monkeypatch):
    """The CPU simulates MPS, whose fused attention does not support dropout."""
    bert = transformers.BertModel(transformers.BertConfig(**BERT_CONFIG))
    network = BertHopNetwork(bert, class_count=3, visual_width=0).train()
    torch.manual_seed(0)
    expected = network.compute_pooled_output(TOKEN_IDS, None)
    monkeypatch.setattr(network_module, "DEVICES_WITHOUT_FUSED_DROPOUT", ("cpu",))
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    torch.manual_seed(0)
    torch.testing.assert_close(network.compute_pooled_output(TOKEN_IDS, None), expected)


def test_report_only_output_matches_bert(bert_path):
    reference_model = transformers.BertModel.from_pretrained(bert_path)
    expected = reference_model(**create_padded_inputs()).pooler_output
    torch.testing.assert_close(compute_report_features(bert_path), expected)


@pytest.mark.parametrize(("visual_width", "is_reused"), [(6, True), (7, False)])
def test_visualbert_projection_is_reused_if_width_matches(tmp_path, visual_width, is_reused):
    save_tiny_bert(tmp_path, "VisualBertForPreTraining", visual_embedding_dim=6)
    embeddings = transformers.VisualBertModel.from_pretrained(tmp_path).embeddings
    network, _ = load_network_and_tokenizer(tmp_path, visual_width)
    projection = network.visual.projection
    assert projection.in_features == visual_width
    assert torch.equal(projection.weight, embeddings.visual_projection.weight) == is_reused
    assert torch.equal(network.visual.segment, embeddings.visual_token_type_embeddings.weight[1])


def test_load_pretrained_accepts_legacy_checkpoint(bert_path, tmp_path):
    """The checkpoint is a pickle with no `model_type`, and LayerNorm keys `gamma` and `beta`."""
    config = json.loads(Path(bert_path, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in BERT_CONFIG}))
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    state_dict = safetensors.torch.load_file(Path(bert_path, "model.safetensors"))
    legacy_state_dict = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in state_dict.items()
    }
    torch.save(legacy_state_dict, tmp_path / "pytorch_model.bin")
    assert torch.equal(compute_report_features(tmp_path), compute_report_features(bert_path))


def test_tokenizer_lowercases_and_truncates_before_separator(bert_path):
    _, tokenizer = load_network_and_tokenizer(bert_path, max_tokens=4)
    assert tokenizer.encode("No MASS there.").tokens == ["[CLS]", "no", "mass", "[SEP]"]
    assert tokenizer.encode("").tokens == ["[CLS]", "[SEP]"]


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message_pattern"),
    [
        (lambda directory: (directory / "vocab.txt").unlink(), r"vocab\.txt.*tokenizer="),
        (
            lambda directory: (directory / "vocab.txt").write_text("\n".join([*VOCABULARY, "x"])),
            f"vocab_size={len(VOCABULARY)}",
        ),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda directory: update_config(directory, num_hidden_layers=3), "16 weights"),
        (lambda directory: update_config(directory, model_type="roberta"), "'roberta'"),
    ],
)
def test_load_pretrained_rejects_invalid_checkpoint(tmp_path, corrupt_checkpoint, message_pattern):
    save_tiny_bert(tmp_path)
    corrupt_checkpoint(tmp_path)
    with pytest.raises(ModelError, match=message_pattern):
        load_network_and_tokenizer(tmp_path)


def test_load_pretrained_rejects_max_tokens_above_position_count(bert_path):
    with pytest.raises(ConfigError, match=r"max_tokens.* 128.* 200"):
        load_network_and_tokenizer(bert_path, max_tokens=200)
