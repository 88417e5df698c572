"""Synthetic episodes: Gaussian classes in a narrow cone, like the features of a real backbone."""

from dataclasses import dataclass, replace

import numpy as np

from vlbench import Episode, Examples, Inputs, Prompts, Runtime


@dataclass
class SyntheticTask:
    """A seeded generator of image features, prompt features and episodes.

    Args:
        class_count: Number of classes.
        feature_dim: Dimension of the pooled features and of each layer.
        signal: Scale of the class means, relative to the noise.
        text_correlation: Correlation of the prompts with the class means, or None for no text.
        seed: Seed of the random number generator.
        layer_signals: The `signal` of each intermediate layer.
    """

    class_count: int = 5
    feature_dim: int = 48
    signal: float = 0.35
    text_correlation: float | None = 0.6
    seed: int = 0
    layer_signals: tuple[float, ...] = ()

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.class_names = tuple(f"class {k}" for k in range(self.class_count))
        self.image_offset, self.text_offset = 2 * self.rng.normal(size=(2, self.feature_dim))
        self.class_directions, self.text_noise = self.rng.normal(
            size=(2, self.class_count, self.feature_dim)
        )

    def sample_examples(self, class_sizes):
        """Sample shuffled single-label examples. `class_sizes` is one count, or one per class."""
        labels = np.repeat(np.arange(self.class_count), class_sizes)
        return self._sample_features(np.eye(self.class_count)[self.rng.permutation(labels)])

    def sample_multilabel_examples(self, sample_count, prevalence=0.3):
        return self._sample_features(self.rng.random((sample_count, self.class_count)) < prevalence)

    def sample_unlabeled(self, class_sizes):
        examples = self.sample_examples(class_sizes)
        return Inputs(pooled=examples.pooled, layers=examples.layers)

    def sample_episode(
        self, shots=4, val_shots=0, *, multilabel=False, logit_scale=30.0, seed=0, thread_count=1
    ):
        """Sample an episode. The shots are per class, or totals in a multi-label task."""
        sample_examples = self.sample_multilabel_examples if multilabel else self.sample_examples
        return Episode(
            classes=self.class_names,
            train=sample_examples(shots),
            val=sample_examples(val_shots),
            prompts=self._sample_prompts(),
            multilabel=multilabel,
            scale=logit_scale,
            seed=seed,
            runtime=Runtime(threads=thread_count),
        )

    def _sample_features(self, targets):
        noise = self.rng.normal(size=(len(targets), self.feature_dim))
        pooled = self.image_offset + self.signal * targets @ self.class_directions + noise
        examples = Examples(pooled=_to_readonly(pooled), targets=_to_readonly(targets))
        if not self.layer_signals:
            return examples
        directions = targets @ self.class_directions
        layer_means = np.multiply.outer(self.layer_signals, directions).swapaxes(0, 1)
        layers = self.text_offset + layer_means + self.rng.normal(size=layer_means.shape)
        return replace(examples, layers=_to_readonly(layers))

    def _sample_prompts(self):
        if self.text_correlation is None:
            return Prompts((), (), ())
        noise_weight = (1 - self.text_correlation**2) ** 0.5
        text_means = self.text_correlation * self.class_directions + noise_weight * self.text_noise
        pools = []
        for class_index, text_mean in enumerate(text_means):
            noise = self.rng.normal(size=(3 + class_index % 4, self.feature_dim))
            pools.append(_to_readonly(self.text_offset + text_mean + 0.3 * noise))
        texts = tuple(tuple(f"prompt {i}" for i in range(len(pool))) for pool in pools)
        return Prompts(self.class_names, texts, tuple(pools))


def _to_readonly(array):
    """Return a read-only float32 copy of `array`, like the arrays in a real episode."""
    array = array.astype(np.float32)
    array.flags.writeable = False
    return array
