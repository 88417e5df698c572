"""Outputs of the authors' code on synthetic weights, and checkpoints in the released formats.

`model_name` is the prefix of a pair of files in tests/reference, such as "kad-224".
"""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from tests.reference.fill import build_checkpoint
from vlbench import Episode, Examples, Prompts, read_image

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


def load_expected_outputs(model_name):
    with np.load(REFERENCE_DIRECTORY / f"{model_name}.expected.npz") as arrays:
        return dict(arrays)


def prepare_reference_images(backbone, expected):
    """Preprocess the images from which the `expected` outputs were computed."""
    image_paths = [REFERENCE_DIRECTORY / "images" / filename for filename in expected["images"]]
    return np.stack([backbone.prepare(read_image(path)) for path in image_paths])


def compute_pixel_statistics(pixels):
    """Return the mean, standard deviation, minimum and maximum of each image, as (N, 4)."""
    values = pixels.reshape(len(pixels), -1).astype(np.float64)
    return np.stack([values.mean(1), values.std(1), values.min(1), values.max(1)], axis=1)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_reports_keys(error, missing_key, unexpected_key):
    """Assert that a `load_strictly` error lists exactly these two keys."""
    _, missing_line, unexpected_line = str(error).splitlines()
    assert "missing" in missing_line
    assert missing_line.endswith(f" {missing_key}")
    assert "unexpected" in unexpected_line
    assert unexpected_line.endswith(f" {unexpected_key}")


@contextmanager
def create_temporary_checkpoint(model_name, checkpoint_path):
    """Write the oracle's synthetic weights, which exceed 500 MiB, and delete them on exit."""
    checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
    manifest_path = REFERENCE_DIRECTORY / f"{model_name}.keys.json"
    try:
        torch.save(build_checkpoint(manifest_path), checkpoint_path)
        yield checkpoint_path
    finally:
        checkpoint_path.unlink(missing_ok=True)


def build_zero_checkpoint(model_name):
    """Return a checkpoint with the real keys and shapes, whose tensors share one stored zero."""
    manifest = json.loads((REFERENCE_DIRECTORY / f"{model_name}.keys.json").read_text())
    zero = torch.zeros(())
    state_dicts = {
        section_name: {key: zero.expand(entry["shape"]) for key, entry in entries.items()}
        for section_name, entries in manifest["sections"].items()
    }
    return state_dicts.get("", state_dicts)


def build_zero_shot_episode(backbone, class_names, prompt_pools=(), multilabel=False):
    empty_examples = Examples(pooled=np.empty((0, 0)), targets=np.empty((0, len(class_names))))
    text_features = tuple(backbone.encode_texts(list(pool)) for pool in prompt_pools)
    return Episode(
        classes=tuple(class_names),
        train=empty_examples,
        val=empty_examples,
        prompts=Prompts(tuple(class_names), tuple(map(tuple, prompt_pools)), text_features),
        multilabel=multilabel,
        scale=backbone.logit_scale(),
    )


def write_vocabulary(vocabulary_path, size, cls_id):
    """Write `size` placeholder tokens, with BERT's special tokens around `cls_id`."""
    tokens = ["[PAD]", *(f"word{index}" for index in range(1, size))]
    tokens[cls_id - 1 : cls_id + 3] = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary_path.write_text("\n".join(tokens) + "\n")
    return str(vocabulary_path)
