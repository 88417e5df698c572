"""A one-file plugin of fake components and data. Load it with `plugins=[fakes.PLUGIN_PATH]`."""

import csv
import os
import signal
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import vlbench
from vlbench import Spec
lazy from vlbench.results.store import ResultStore

PLUGIN_PATH = Path(__file__)
CLASSES = ("edema", "effusion", "normal")
FAST_PROBE_PARAMS = "steps=60,batch_sizes=2,4"


def log_event(event):
    """Append to the file that FAKE_LOG names, from any process."""
    if log_path := os.environ.get("FAKE_LOG"):
        with Path(log_path).open("a") as file:
            file.write(f"{event}\n")


@dataclass
class PixelBackbone(vlbench.Backbone):
    weights: Path | None = None
    delay_seconds: float = 0.0

    def prepare(self, image):
        time.sleep(self.delay_seconds)
        return np.asarray(image.convert("L").resize((6, 6)), np.float32).ravel() / 255

    def encode_images(self, images, tokens=False):
        log_event(f"images {len(images)}")
        pooled = np.stack(images) + (float(self.weights.read_text()) if self.weights else 0)
        return {"pooled": pooled, **({"tokens": pooled.reshape(-1, 6, 6)} if tokens else {})}

    def encode_texts(self, texts):
        log_event(f"texts {len(texts)}")
        return np.stack([np.random.default_rng(zlib.crc32(t.encode())).random(36) for t in texts])


@dataclass
class CenteredBackbone(PixelBackbone):
    """Subtracts the mean training image."""

    def fit(self, images):
        log_event(f"fit {len(images)}")
        return {"mean": np.mean(list(images), axis=0)}

    def restore(self, state):
        self.mean = state["mean"]

    def encode_images(self, images, tokens=False):
        return super().encode_images([image - self.mean for image in images], tokens)


@dataclass(frozen=True)
class ClassMeanAdapter(vlbench.Adapter):
    delay_seconds: float = 0.0

    def fit(self, episode):
        log_event(f"episode {len(episode.train)} {episode.seed}")
        if (trigger_path := os.environ.get("FAKE_KILL")) and episode.seed == 1:
            try:
                Path(trigger_path).unlink()
            except FileNotFoundError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(self.delay_seconds)
        sums = episode.train.targets.T @ vlbench.unit(episode.train.pooled)
        return vlbench.LinearPredictor(30 * vlbench.unit(sums), multilabel=episode.multilabel)


@vlbench.hookimpl
def vlbench_backbones():
    yield Spec("pixels", PixelBackbone, provides=("pooled", "tokens", "text"))
    yield Spec("mute", PixelBackbone, provides=("pooled",))
    yield Spec("centred", CenteredBackbone, provides=("pooled",))


@vlbench.hookimpl
def vlbench_adapters():
    yield Spec("means", ClassMeanAdapter, provides=("multi-label",))


def write_scans(directory, images_per_class=24, seed=0):
    """Write noisy 12 x 12 images, two per patient, and return the path of their manifest."""
    rng = np.random.default_rng(seed)
    patterns = (
        np.random.default_rng(99).integers(0, 50, (len(CLASSES), 3, 3)).repeat(4, 1).repeat(4, 2)
    )
    rows = []
    for name, pattern in zip(CLASSES, patterns, strict=True):
        (directory / name).mkdir(parents=True)
        for i in range(images_per_class):
            pixels = (pattern + rng.integers(0, 200, (12, 12))).astype(np.uint8)
            Image.fromarray(pixels).save(directory / name / f"scan{i}.png")
            patient = f"secret-{name}-{i // 2}"
            rows.append(
                {
                    "path": f"{name}/scan{i}.png",
                    "label": name,
                    "patient_id": patient,
                    "sex": "FM"[i % 2],
                }
            )
    return write_rows(directory / "manifest.csv", rows)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_log_odds(output_directory):
    """Return all stored log-odds by method label, shots and seed."""
    return {
        (result.header.method.label, episode.shots, episode.seed): values
        for result in ResultStore(output_directory / "results").read_all().results
        if not result.header.method.baseline
        for episode, values in zip(result.header.episodes, result.log_odds, strict=True)
    }
