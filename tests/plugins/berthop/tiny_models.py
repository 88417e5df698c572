"""A tiny BERT, and synthetic reports that use its vocabulary."""

import numpy as np
import torch
import transformers

from vlbench import Episode, Examples, Runtime

FINDINGS = ("edema", "mass", "nodule")
NORMAL_SENTENCES = (
    "The heart is normal.",
    "Lungs are clear.",
    "Bones are intact.",
    "The aorta is stable.",
)
REPORT_WORDS = "the heart is normal lungs are clear bones intact aorta stable there no a ."
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FINDINGS, *REPORT_WORDS.split()]
BERT_CONFIG = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}


def save_tiny_bert(directory, architecture="BertForPreTraining", **config_overrides):
    """Save a randomly initialized model and its vocabulary, and return `directory` as a string."""
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**BERT_CONFIG | config_overrides)
    model_class(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(VOCABULARY))
    return str(directory)


def create_examples(sample_count, seed, multilabel=True):
    """Return samples that encode each finding in a report sentence and in the first image token."""
    rng = np.random.default_rng(seed)
    if multilabel:
        targets = rng.random((sample_count, 3)) < (0.4, 0.15, 0.25)
    else:
        targets = np.eye(3, dtype=bool)[rng.integers(3, size=sample_count)]
    reports = []
    for target in targets:
        finding_sentences = [f"There is a {finding}." for finding in np.array(FINDINGS)[target]]
        sentences = [*rng.choice(NORMAL_SENTENCES, 2), *finding_sentences]
        reports.append(" ".join(rng.permutation(sentences)))
    tokens = rng.normal(size=(sample_count, 4, 6)).astype(np.float32) / 4
    tokens[:, 0, :3] += 3 * targets
    return Examples(
        pooled=np.empty((sample_count, 0), np.float32),
        tokens=tokens,
        reports=reports,
        targets=targets.astype(np.float32),
    )


def create_episode(sample_count=96, multilabel=True, **episode_fields):
    episode_fields.setdefault("runtime", Runtime("cpu", threads=1))
    return Episode(
        classes=FINDINGS,
        train=create_examples(sample_count, seed=0, multilabel=multilabel),
        val=create_examples(0, seed=0, multilabel=multilabel),
        multilabel=multilabel,
        **episode_fields,
    )
