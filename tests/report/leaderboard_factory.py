"""Create result directories from simulated predictions with a known signal strength."""

import zlib
from pathlib import Path

import numpy as np
import tomli_w
from scipy.special import logit

from vlbench.results.records import (
    ComponentRecord,
    EpisodeRecord,
    MethodRecord,
    ResultFile,
    ResultHeader,
    RunManifest,
    SplitRecord,
)
from vlbench.results.store import ResultStore
from vlbench.splits.protocol import Protocol
from vlbench.utils.hashing import hash_values

CLASS_NAMES = ("Atelectasis", "Cardiomegaly", "Edema")


def make_component(label, **overrides):
    """Return a `ComponentRecord` whose name and key are derived from `label`."""
    defaults = {
        "label": label,
        "key": f"{zlib.crc32(label.encode()):08x}",
        "name": label.partition(":")[0],
        "version": "1",
        "params": {},
        "package": "tests",
    }
    return ComponentRecord(**defaults | overrides)


def make_method(adapter, selector=None, backbone="net", **overrides):
    """Return a `MethodRecord` from labels or records. A method with a selector also reads text."""
    backbone, adapter, selector = (
        make_component(component) if isinstance(component, str) else component
        for component in (backbone, adapter, selector)
    )
    overrides.setdefault("inputs", ("image", "text") if selector else ("image",))
    overrides.setdefault("prompts", "pool" if "text" in overrides["inputs"] else None)
    return MethodRecord.from_fields(
        backbone=backbone, adapter=adapter, selector=selector, **overrides
    )


class SimulatedLeaderboard:
    """A leaderboard directory to which results can be added. Each patient has two test samples."""

    def __init__(
        self, directory, classes=CLASS_NAMES, sample_count=120, protocol=None, **split_overrides
    ):
        self.directory = Path(directory)
        self.protocol = protocol or Protocol()
        self.store = ResultStore(self.directory / "results")
        self.methods = []
        split_defaults = {
            "name": "simulated",
            "source": "Drawn at random.",
            "origins": ("simulation",),
            "notes": (),
            "fingerprint": "f" * 64,
            "key": "a" * 64,
            "multilabel": False,
            "sizes": {"train": sample_count, "val": 0, "test": sample_count},
            "labels": [(index // 2 % len(classes),) for index in range(sample_count)],
            "groups": [index // 2 for index in range(sample_count)],
        }
        self.split = SplitRecord(classes=classes, **split_defaults | split_overrides)
        self.store.add_split(self.split)
        self.comparison_key = hash_values(self.split.key, self.protocol.model_dump())
        self.targets = np.zeros((len(self.split.labels), len(classes)), dtype=bool)
        for sample_index, class_indices in enumerate(self.split.labels):
            self.targets[sample_index, list(class_indices)] = True
        # Common to all methods and seeds, so that their errors are correlated.
        self._sample_noise = np.random.default_rng(0).normal(size=self.targets.shape)

    def add_results(self, method, signal, shots=(1, 4), seeds=range(5), pool=None, salt=0):
        """Store one result file. Scores increase with `signal` and with the index in `shots`.

        Returns:
            The predicted probabilities, of shape (episodes, samples, classes).
        """
        rng = np.random.default_rng([zlib.crc32(method.label.encode()), salt])
        class_names = self.split.classes
        if method.selector and not pool:
            pool = [[f"{name}, wording {index}" for index in range(6)] for name in class_names]
        episodes = []
        logits = []
        for shot_index, shot_count in enumerate(shots):
            label_count = 2 * len(class_names) * (shot_count if isinstance(shot_count, int) else 20)
            for seed in seeds if shot_count else [0]:
                selected = pool and [(0, int(rng.integers(1, len(prompts)))) for prompts in pool]
                episodes.append(
                    EpisodeRecord(
                        shots=shot_count, seed=seed, labels=label_count, selected=selected
                    )
                )
                strength = signal * (1 + shot_index / 4) + 0.1 * np.sin(seed)
                noise = 0.5 * rng.standard_normal(self.targets.shape, dtype="f4")
                logits.append((strength * self.targets + self._sample_noise + noise).astype("f4"))
        odds = np.exp(logits, dtype=float)
        probabilities = odds / (1 + odds if self.split.multilabel else odds.sum(-1, keepdims=True))
        header = ResultHeader(
            split=self.split.key,
            setting=self.comparison_key,
            protocol=self.protocol,
            method=method,
            pool=pool,
            episodes=episodes,
            versions={"python": "3.12.1", "vlbench": "0.1.0"},
        )
        self.store.add_result(ResultFile(header, logit(probabilities)))
        self.methods.append(method)
        return probabilities

    def write_config(self, **fields):
        """Write `fields` to `benchmark.toml`."""
        (self.directory / "benchmark.toml").write_text(tomli_w.dumps(fields), encoding="utf-8")

    def write_manifest(self, seed_count=5, **fields):
        """Write a `current.json` that lists every method added so far."""
        manifest = RunManifest(
            setting=self.comparison_key,
            methods={method.label: method.key for method in self.methods},
            seeds={method.label: seed_count for method in self.methods},
            **fields,
        )
        (self.directory / "current.json").write_text(manifest.model_dump_json(), encoding="utf-8")

    @property
    def readme(self):
        return (self.directory / "README.md").read_text(encoding="utf-8")


def create_example_results(
    directory, backbones=("net",), extra_adapter_count=0, shots=(1, 4), seed_count=5, **options
):
    """Simulate zero-shot, a probe, and a better probe with text under two equally good selectors.

    `options` are passed to `SimulatedLeaderboard`, which is returned.
    """
    simulation = SimulatedLeaderboard(directory, **options)
    text_adapter = make_component("with-text", control="probe")
    configurations = [
        ("probe", None, 0.6),
        (text_adapter, "chance", 1.2),
        (text_adapter, make_component("clever", control="chance"), 1.2),
        *((f"other-{index}", None, 0.4 + index / 20) for index in range(extra_adapter_count)),
    ]
    for backbone_index, backbone in enumerate(backbones):
        zero_shot = make_method("zero", None, backbone, inputs=("image", "text"))
        simulation.add_results(zero_shot, 0.5, shots=[0])
        for adapter, selector, signal in configurations:
            method = make_method(adapter, selector, backbone)
            backbone_signal = signal / (1 + backbone_index / 3)
            simulation.add_results(method, backbone_signal, shots, range(seed_count))
    simulation.write_config(name="Study", description="A simulated study.")
    simulation.write_manifest(seed_count)
    return simulation
