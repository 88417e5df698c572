"""The label-free reduction of a backbone's intermediate layers to principal components.

In shapes, N is the number of samples, L the number of layers, H their padded width and C the
number of components per layer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vlbench.components.arrays import Floats, Rows, unit
from vlbench.utils.threads import parallel_map

COMPONENT_COUNT = 48
"""The number of principal components retained for each layer."""
_SHRINKAGE_SAMPLE_COUNT = 10
"""The pseudo-count with which a channel's variance is shrunk toward the median of its layer."""
_MIN_VARIANCE = 1e-10
_MAX_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True, eq=False)
class LayerProjection:
    """A reduction of `Inputs.layers` to 48 principal components per layer, fitted without labels.

    Each layer is L2-normalized, standardized, L2-normalized again and projected. This is the
    projection that `features=layers` applies.
    """

    means: Floats
    """Channel means of shape (L, H), for L layers of padded width H."""
    deviations: Floats
    """Channel standard deviations of shape (L, H)."""
    axes: Floats
    """Principal axes of shape (L, H, 48)."""

    @classmethod
    def fit(cls, layers: Floats, thread_count: int = 1) -> Self:
        """Fit the projection on a sample of training images.

        Args:
            layers: Intermediate features of shape (N, L, H).
            thread_count: The number of worker threads.

        Returns:
            The fitted projection.
        """
        layers = unit(layers)
        means = layers.mean(axis=0)
        variances = layers.var(axis=0)
        # The medians exclude padding and constant channels.
        median_variances = np.array(
            [
                np.median(layer_variances[layer_variances > 0]) if layer_variances.any() else 1
                for layer_variances in variances
            ]
        )
        shrinkage = _SHRINKAGE_SAMPLE_COUNT / len(layers) * median_variances
        shrinkage = np.maximum(shrinkage, _MIN_VARIANCE)
        deviations = np.sqrt(variances + shrinkage[:, None]).astype(np.float32)
        standardized_layers = unit((layers - means) / deviations).swapaxes(0, 1)
        axes = list(parallel_map(compute_principal_axes, standardized_layers, thread_count))
        return cls(means, deviations, np.stack(axes))

    def project_layers(self, layers: Rows) -> Floats:
        """Project intermediate features, reading them in batches to bound memory.

        Args:
            layers: Intermediate features of shape (N, L, H).

        Returns:
            The concatenated components of all layers, of shape (N, L * 48).
        """
        layer_count, _, component_count = self.axes.shape
        components = np.empty((len(layers), layer_count * component_count), self.axes.dtype)
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // self.means.size)
        for start in range(0, len(layers), chunk_size):
            chunk = slice(start, start + chunk_size)
            standardized_layers = unit((unit(layers[chunk]) - self.means) / self.deviations)
            components[chunk] = np.hstack(list(standardized_layers.swapaxes(0, 1) @ self.axes))
        return components


def compute_principal_axes(samples: Floats) -> Floats:
    """Compute the (H, C) principal axes of centered (N, H) `samples`.

    Columns beyond the rank of `samples` are zero.
    """
    use_gram_matrix = len(samples) < samples.shape[1]
    scatter = samples @ samples.T if use_gram_matrix else samples.T @ samples
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    top_eigenvectors = eigenvectors[:, eigenvalues > 1e-4 * eigenvalues[-1]][:, -COMPONENT_COUNT:]
    axes = unit(top_eigenvectors.T @ samples).T if use_gram_matrix else top_eigenvectors
    return np.pad(axes, [(0, 0), (0, COMPONENT_COUNT - axes.shape[1])])
