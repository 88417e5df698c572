"""Time BERT-base training on the OpenI reports in VLBENCH_TEST_DATA, with 15 visual tokens.

    python -m tests.speed.berthop_epoch [STEPS]

Each timing is the mean of STEPS steps of 18 samples after one warmup step, extrapolated to 2,912
samples. The baseline is VisualBertModel in float32 with AdamW, padded to 128 + 15 tokens. "Full
fine-tuning" trains all weights on complete reports, as the baseline does. The default configuration
also freezes layers and drops sentences. bfloat16 is timed only on a CPU with native support.
"""

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from vlbench import Episode, Examples, Runtime, model_folder
from vlbench_berthop.adapter import BertHop
from vlbench_openi.dataset import OpenI

BERT_HUB_ID = "google-bert/bert-base-uncased"
BATCH_SIZE = 18
SAMPLE_COUNT = 2912


def load_openi_episode():
    task = OpenI(images="none").load(Path(os.environ["VLBENCH_TEST_DATA"], "openi"))
    samples = [sample for sample in task.samples if sample.split == "train"]
    tokens = np.random.default_rng(0).standard_normal((1, 15, 2048), np.float32)
    targets = [[name in sample.labels for name in task.classes] for sample in samples]
    train_set = Examples(
        pooled=np.empty((SAMPLE_COUNT, 0), np.float32),
        tokens=np.broadcast_to(tokens, (SAMPLE_COUNT, 15, 2048)),
        reports=[sample.report for sample in samples],
        targets=np.float32(targets),
    )
    return Episode(classes=tuple(task.classes), train=train_set, val=train_set, multilabel=True)


def measure_baseline_epoch(train_set, step_count):
    config = transformers.VisualBertConfig(visual_embedding_dim=2048)
    model = transformers.VisualBertModel(config).train()
    head = torch.nn.Linear(768, 14)
    tokenizer = transformers.BertTokenizer.from_pretrained(model_folder(BERT_HUB_ID))
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-5)
    step_end_times = []
    for step in range(step_count + 1):
        batch = slice(step * BATCH_SIZE, (step + 1) * BATCH_SIZE)
        text_inputs = tokenizer(
            train_set.reports[batch],
            padding="max_length",
            truncation=True,
            max_length=128,
            return_tensors="pt",
        )
        outputs = model(**text_inputs, visual_embeds=torch.tensor(train_set.tokens[batch]))
        logits = head(outputs.pooler_output)
        torch.nn.BCEWithLogitsLoss()(logits, torch.tensor(train_set.targets[batch])).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimizer.step()
        optimizer.zero_grad()
        step_end_times.append(time.perf_counter())
    return estimate_epoch_seconds(step_end_times)


def measure_berthop_epoch(episode, adapter, step_count, precision="float32"):
    """Time `adapter.fit`, interrupted after `step_count` steps, at its mean sentence retention."""
    step_end_times = []

    def record_step_end(*_):
        step_end_times.append(time.perf_counter())
        if len(step_end_times) > step_count:
            raise TimeoutError

    mean_keep = np.mean([adapter.get_keep_probability(step, 1000) for step in range(1000)])
    with register_optimizer_step_post_hook(record_step_end), suppress(TimeoutError):
        replace(adapter, keep=mean_keep).fit(replace(episode, runtime=Runtime("cpu", precision)))
    return estimate_epoch_seconds(step_end_times)


def estimate_epoch_seconds(step_end_times):
    return np.diff(step_end_times).mean() * SAMPLE_COUNT / BATCH_SIZE


def measure(step_count=3):
    episode = load_openi_episode()
    default_adapter = BertHop(init=BERT_HUB_ID, batch_size=BATCH_SIZE)
    adapters = {
        "full fine-tuning": replace(default_adapter, layers="all", balance=0, keep=1),
        "default configuration": default_adapter,
    }
    precisions = ["float32"]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        precisions.append("bf16")
    baseline_seconds = measure_baseline_epoch(episode.train, min(step_count, 2))
    return [
        (
            f"One BERTHop epoch on OpenI, {config_name}, {precision}",
            "VisualBertModel, padded, float32",
            measure_berthop_epoch(episode, adapter, step_count, precision),
            baseline_seconds,
        )
        for precision in precisions
        for config_name, adapter in adapters.items()
    ]


if __name__ == "__main__":
    for workload, baseline_name, seconds, baseline_seconds in measure(*map(int, sys.argv[1:])):
        print(
            f"{workload}: {seconds:.0f} s; {baseline_name}: {baseline_seconds:.0f} s "
            f"({baseline_seconds / seconds:.1f}x)"
        )
