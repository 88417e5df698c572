"""Synthetic datasets of precomputed features, so that timings exclude the backbone."""

import numpy as np
import pandas as pd

CLASS_NAMES = [f"c{class_index}" for class_index in range(5)]
FEATURE_DIM = 768
FEATURES_FILE_NAME = "features.npz"


def write_datasets(directory, sample_count, dataset_count=1):
    """Write datasets with two images per patient, and one file with the features of all of them.

    Args:
        directory: Receives the feature file, and one subdirectory for each dataset.
        sample_count: The number of samples in each dataset.
        dataset_count: The number of datasets.

    Returns:
        The list of manifest paths, and the `--backbone` value that reads the feature file.
    """
    rng = np.random.default_rng(0)
    sample_indices = np.arange(dataset_count * sample_count)
    patient_ids = sample_indices // 2
    class_indices = patient_ids % len(CLASS_NAMES)
    image_names = [f"{sample_index}.png" for sample_index in sample_indices]
    features = rng.normal(size=(len(image_names), FEATURE_DIM))
    features += 0.1 * rng.normal(size=(len(CLASS_NAMES), FEATURE_DIM))[class_indices]
    features_path = directory / FEATURES_FILE_NAME
    np.savez(features_path, paths=image_names, features=features.astype(np.float32))

    labels = np.array(CLASS_NAMES)[class_indices]
    samples = pd.DataFrame({"path": image_names, "label": labels, "patient_id": patient_ids})
    manifest_paths = []
    for dataset_index in range(dataset_count):
        manifest_path = directory / f"dataset{dataset_index}" / "manifest.csv"
        manifest_path.parent.mkdir()
        start_index = dataset_index * sample_count
        samples[start_index : start_index + sample_count].to_csv(manifest_path, index=False)
        manifest_paths.append(manifest_path)
    return manifest_paths, f"precomputed:file={features_path}"


def read_dataset(manifest_path):
    """Return the manifest as a data frame and its (N, D) features, without using vlbench."""
    manifest = pd.read_csv(manifest_path)
    sample_indices = manifest.path.str.removesuffix(".png").astype(int)
    features_path = manifest_path.parents[1] / FEATURES_FILE_NAME
    return manifest, np.load(features_path)["features"][sample_indices]
