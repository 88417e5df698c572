"""Time the paper's linear probe grid on 768-dimensional features: `python -m tests.speed.probing`.

The features are random and the classes overlap, so validation AUC rarely reaches 1 and few heads
stop early. The baselines run a few steps at each batch size, extrapolated to the entire grid.
"""

import itertools
import os
from collections import Counter
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import vlbench
from tests import fakes
from tests.speed.common import (
    create_temporary_workspace,
    print_measurements,
    time_call,
    time_command,
)

FEATURE_DIM = 768
STEP_COUNT = 12_800
HEADS_PER_BATCH_SIZE = 6
"""Two learning rates times three weight decays."""
SHOTS = (1, 2, 4, 8, 16)
BATCH_SIZES = (1, 2, 4, 8, 16)
LOOP_BASELINE = "Standard PyTorch training loop"


def write_dataset(directory, class_count, class_size):
    """Write synthetic precomputed features, and return the dataset and backbone options."""
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(class_count), class_size)
    features = rng.standard_normal((len(labels), FEATURE_DIM), np.float32) + 1
    features += 0.07 * rng.standard_normal((class_count, FEATURE_DIM), np.float32)[labels]
    paths = [f"{index}.png" for index in range(len(labels))]
    features_path = directory / "features.npz"
    np.savez(features_path, paths=paths, features=features)
    manifest_path = fakes.write_rows(
        directory / "manifest.csv",
        [{"path": path, "label": f"c{label}"} for path, label in zip(paths, labels, strict=True)],
    )
    return {"dataset": manifest_path, "backbone": f"precomputed:file={features_path}"}


def time_cli_run(options):
    """Run the linear probe with these CLI `options`, and return its seconds and peak GB."""
    arguments = ["--adapter", "linear-probe"]
    for name, value in options.items():
        arguments += [f"--{name}", value]
    return time_command("run", *arguments)


def sample_examples(class_count, shots):
    features = torch.nn.functional.normalize(torch.randn(class_count * shots, FEATURE_DIM) + 1)
    return features, torch.arange(class_count).repeat(shots)


def time_loop_step(batch_size, class_count=5, shots=16, val_shots=4, step_count=300):
    """Return the seconds per step of nn.Linear, DataLoader, AdamW and scikit-learn's AUC."""
    head = torch.nn.Linear(FEATURE_DIM, class_count, bias=False)
    val_features, val_labels = sample_examples(class_count, val_shots)
    optimizer = torch.optim.AdamW(head.parameters(), 1e-4)
    dataset = TensorDataset(*sample_examples(class_count, shots))
    loader = DataLoader(dataset, batch_size, shuffle=True, drop_last=True)

    def train_head(max_steps):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step, (features, labels) in enumerate(itertools.islice(batches, max_steps)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(100 * head(features), labels).backward()
            optimizer.step()
            if step % 10 == 0:
                with torch.no_grad():
                    val_scores = (100 * head(val_features)).softmax(1)
                    roc_auc_score(val_labels, val_scores, multi_class="ovr")

    train_head(10)
    seconds, _ = time_call(train_head, step_count)
    return seconds / step_count


def time_stacked_step(batch_size, head_count, step_count=100):
    """Return the seconds per step and head when all heads are one tensor, with fused AdamW."""
    features, labels = sample_examples(5, 16)
    val_features, val_labels = sample_examples(5, 4)
    weights = (torch.rand(head_count, 5, FEATURE_DIM) / FEATURE_DIM**0.5).requires_grad_()
    optimizer = torch.optim.AdamW([weights], 1e-4, fused=True)
    batch_indices = torch.randint(len(features), (step_count, head_count, batch_size))
    best_weights = weights.detach().clone()
    best_aucs = torch.zeros(head_count)
    is_positive = torch.nn.functional.one_hot(val_labels).bool()
    pair_mask = is_positive[:, None] & ~is_positive[None]

    def train_heads():
        for step, indices in enumerate(batch_indices):
            optimizer.zero_grad()
            logits = 100 * weights @ features[indices].transpose(1, 2)
            torch.nn.functional.cross_entropy(logits, labels[indices]).backward()
            optimizer.step()
            if step % 10 == 0:
                with torch.no_grad():
                    scores = (100 * val_features @ weights.transpose(1, 2)).softmax(2)
                    is_concordant = (scores[:, :, None] > scores[:, None]) & pair_mask
                    aucs = is_concordant.sum((1, 2, 3)).float()
                    best_weights[aucs > best_aucs] = weights[aucs > best_aucs]
                    torch.maximum(best_aucs, aucs, out=best_aucs)

    train_heads()
    seconds, _ = time_call(train_heads)
    return seconds / step_count / head_count


def measure_grid(seed_count=10):
    head_counts = Counter()
    for shots, batch_size in itertools.product(SHOTS, BATCH_SIZES):
        if batch_size < 5 * shots:
            head_counts[batch_size] += HEADS_PER_BATCH_SIZE * seed_count
    loop_seconds = STEP_COUNT * sum(
        head_count * time_loop_step(batch_size) for batch_size, head_count in head_counts.items()
    )
    stacked_seconds = STEP_COUNT * sum(
        head_count * time_stacked_step(batch_size, head_count)
        for batch_size, head_count in head_counts.items()
    )
    with create_temporary_workspace() as directory:
        options = write_dataset(directory, class_count=5, class_size=200)
        episode_options = options | {"shots": 4, "seeds": 1}
        with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "numba")):
            cold_seconds, _ = time_cli_run(episode_options | {"out": directory / "cold"})
            warm_seconds, _ = time_cli_run(episode_options | {"out": directory / "warm"})
            cli_seconds, _ = time_cli_run(options | {"seeds": seed_count, "out": directory / "cli"})
        arguments = {
            "dataset": options["dataset"],
            "backbones": options["backbone"],
            "adapters": "linear-probe",
            "progress": False,
        }
        vlbench.run(**arguments, shots=1, seeds=1, out=directory / "warmup")
        api_seconds, _ = time_call(
            vlbench.run, **arguments, seeds=seed_count, out=directory / "api"
        )
    million_steps = head_counts.total() * STEP_COUNT / 1e6
    workload = f"Probe grid, {len(SHOTS) * seed_count} episodes, {million_steps:.0f} million steps"
    return [
        (f"{workload}, command", LOOP_BASELINE, cli_seconds, loop_seconds),
        (f"{workload}, Python", LOOP_BASELINE, api_seconds, loop_seconds),
        (f"{workload}, Python", "Stacked heads, fused AdamW", api_seconds, stacked_seconds),
        ("One episode, command, including compilation", "", cold_seconds, 0),
        ("One episode, command, compiled", "", warm_seconds, 0),
    ]


def measure_large_episodes():
    measurements = []
    for workload, class_count, class_size, shots, val_shots, test_fraction in [
        ("100 classes, 16 shots", 100, 44, 16, 4, 0.5),
        ("100,000 images, --shots all", 5, 22_222, "all", 2000, 0.1),
    ]:
        step_seconds = sum(
            time_loop_step(batch_size, class_count, val_shots=val_shots, step_count=20)
            for batch_size in BATCH_SIZES
        )
        loop_seconds = STEP_COUNT * HEADS_PER_BATCH_SIZE * step_seconds
        with create_temporary_workspace() as directory:
            options = write_dataset(directory, class_count, class_size)
            options |= {"shots": shots, "test-fraction": test_fraction, "seeds": 1}
            seconds, peak_gb = time_cli_run(options | {"out": directory / "out"})
        description = f"One episode, {workload}, command ({peak_gb:.1f} GB)"
        measurements.append((description, LOOP_BASELINE, seconds, loop_seconds))
    return measurements


if __name__ == "__main__":
    print_measurements(measure_grid())
    print_measurements(measure_large_episodes())
