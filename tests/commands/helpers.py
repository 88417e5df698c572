"""Helpers for the end-to-end tests of the commands."""

import numpy as np
import pandas as pd
from PIL import Image

from tests import fakes

LINEAR_PROBE = f"linear-probe:{fakes.FAST_PROBE_PARAMS}"
CROSS_MODAL_PROBE = f"cross-modal:{fakes.FAST_PROBE_PARAMS}"


def read_report(leaderboard):
    """Return the text of the `README.md` of `leaderboard`."""
    return (leaderboard.folder / "README.md").read_text(encoding="utf-8")


def read_split_table(output_directory):
    """Return `local/split.csv` of `output_directory` as a DataFrame."""
    return pd.read_csv(output_directory / "local/split.csv")


def update_manifest(manifest_path, get_updates):
    """Merge `get_updates(row_index, row)` into each manifest row, and return `manifest_path`."""
    rows = fakes.read_rows(manifest_path)
    updated_rows = [row | get_updates(row_index, row) for row_index, row in enumerate(rows)]
    return fakes.write_rows(manifest_path, updated_rows)


def add_label_noise(manifest_path):
    """Change every seventh label, so that no method is perfect, and return those rows' paths."""
    manifest = pd.read_csv(manifest_path)
    noisy_indices = manifest.index[::7]
    manifest.loc[noisy_indices, "label"] = [
        fakes.CLASSES[fakes.CLASSES.index(label) - 1] for label in manifest.label[noisy_indices]
    ]
    manifest.to_csv(manifest_path, index=False)
    return set(manifest.path[noisy_indices])


def compute_reference_features(image_paths):
    """Return the (images, 36) features of `fakes.PixelBackbone`, computed without vlbench."""
    return np.array([np.ravel(Image.open(path).resize((6, 6))) for path in image_paths]) / 255


def filter_events(events, event_type):
    """Return the `events` of the fake components whose first word is `event_type`."""
    return [event for event in events if event.split()[0] == event_type]
