"""Compare `auto` with zero-shot, using synthetic prompts of known quality on real DINOv2 features.

    python -m tests.accuracy.synthetic_prompts OUTPUT_DIRECTORY [SEEDS]

The `very-good` prompts are a linear discriminant and the `good` prompts are class means, both
fitted on all images of a dataset. That includes the test set, so training labels can add almost
nothing to them. The `useless` prompts are random, and the `misleading` prompts are the `very-good`
ones with permuted classes.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import vlbench
from tests.accuracy.adapters import (
    DATASET_NAMES,
    SHOTS,
    format_markdown_table,
    load_features_and_labels,
    run_adapters,
)
from tests.plugins.adapters.adapter_factory import SPECS, create_adapter


def create_synthetic_prompts(dataset_name):
    """Return the class names, and a (K, D) array of prompt features for each quality level."""
    features, labels = load_features_and_labels(dataset_name, "dinov2")
    features = vlbench.unit(features.astype(float))
    class_names, class_indices = np.unique(labels, return_inverse=True)
    class_means = np.stack([features[labels == name].mean(axis=0) for name in class_names])
    covariance = np.cov((features - class_means[class_indices]).T)
    covariance += 3 * covariance.diagonal().mean() * np.eye(len(covariance))
    class_means -= class_means.mean(axis=0)
    discriminant = np.linalg.solve(covariance, class_means.T).T
    prompts_by_quality = {
        "very-good": discriminant,
        "good": class_means,
        "useless": np.random.default_rng(0).normal(size=class_means.shape),
        "misleading": np.roll(discriminant, 1, axis=0),
    }
    # Project out the mean direction, so that all classes score equally on the mean image.
    mean_direction = vlbench.unit(features.mean(axis=0))
    return tuple(class_names), {
        quality: prompt_features - np.outer(prompt_features @ mean_direction, mean_direction)
        for quality, prompt_features in prompts_by_quality.items()
    }


def create_specs(quality, class_names, prompt_features):
    """Create specs for `auto` and for zero-shot classification that use `prompt_features`."""
    texts = (("",),) * len(class_names)
    prompts = vlbench.Prompts(class_names, texts, tuple(prompt_features[:, None]))

    class SyntheticPromptAuto(vlbench.Adapter):
        def fit(self, episode):
            assert episode.classes == class_names
            return create_adapter("auto").fit(replace(episode, prompts=prompts))

    class SyntheticPromptZeroShot(vlbench.Adapter):
        def fit(self, episode):
            return vlbench.LinearPredictor(30 * prompts.means())

    return [
        replace(SPECS["auto"], name=f"auto-{quality}", target=SyntheticPromptAuto(), default=False),
        vlbench.Spec(f"zero-shot-{quality}", SyntheticPromptZeroShot(), provides=("zero-shot",)),
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("seeds", type=int, nargs="?", default=10)
    options = parser.parse_args()
    aucs = defaultdict(list)
    for dataset_name in DATASET_NAMES:
        class_names, prompts_by_quality = create_synthetic_prompts(dataset_name)
        specs = []
        for quality, prompt_features in prompts_by_quality.items():
            specs += create_specs(quality, class_names, prompt_features)
        run_directory = options.output_directory / dataset_name
        results = run_adapters(run_directory, dataset_name, "dinov2", specs, options.seeds)
        results = results.astype({"shots": int}).sort_values("shots")
        for spec in specs:
            aucs[spec.name].append(results[results.adapter == spec.name].auc.to_numpy())

    table_rows = []
    for quality in prompts_by_quality:
        zero_shot_aucs = np.array(aucs[f"zero-shot-{quality}"])
        gains = aucs[f"auto-{quality}"] - zero_shot_aucs
        gain_cells = [f"{gain:+.3f}" for gain in (*gains.mean(axis=0), gains.min())]
        table_rows.append([quality.replace("-", " "), f"{zero_shot_aucs.mean():.3f}", *gain_cells])
    header = ["Prompts", "Zero-shot AUC", *SHOTS, "Minimum"]
    print(format_markdown_table(header, table_rows), end="")


if __name__ == "__main__":
    main()
