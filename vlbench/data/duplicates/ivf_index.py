"""Nearest-neighbor search by cosine similarity, with an inverted file (IVF) index."""

from dataclasses import dataclass

import numpy as np

from vlbench.components.arrays import Floats, Ints, unit

_MEAN_CELL_SIZE = 400
_PROBE_COUNT = 10
"""Cells searched per query. An index with no more cells than this uses exhaustive search."""
_KMEANS_ITERATIONS = 5
_TRAINING_VECTORS_PER_CELL = 64
_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class IvfIndex:
    """An index of unit vectors, partitioned into cells by spherical k-means."""

    vectors: Floats
    """(N, D) indexed vectors."""
    centroids: Floats
    """(C, D) centroid of each cell."""
    cell_indices: Ints
    """(N,) cell of each vector."""

    @classmethod
    def from_vectors(cls, vectors: Floats) -> IvfIndex:
        """Build an index of (N, D) unit `vectors`.

        The first vectors initialize and train k-means, so their order must be pseudorandom.
        """
        cell_count = len(vectors) // _MEAN_CELL_SIZE
        if cell_count <= _PROBE_COUNT:
            cell_count = 1
        centroids = vectors[:cell_count]
        training_vectors = vectors[: _TRAINING_VECTORS_PER_CELL * len(centroids)]
        for _ in range(_KMEANS_ITERATIONS):
            assignments = _find_nearest_centroids(training_vectors, centroids, 1)[:, 0]
            cell_sums = np.zeros_like(centroids)
            np.add.at(cell_sums, assignments, training_vectors)
            centroids = unit(cell_sums)
        return cls(vectors, centroids, _find_nearest_centroids(vectors, centroids, 1)[:, 0])

    def find_nearest(
        self, queries: Floats, query_indices: Ints, groups: Ints
    ) -> tuple[Ints, Floats]:
        """Find the most cosine-similar vector outside the group of each of `queries`.

        Args:
            queries: (Q, D) unit vectors.
            query_indices: (Q,) index of the sample that each query describes.
            groups: (N,) group of each indexed sample.

        Returns:
            The (Q,) indices of the neighbors and their (Q,) cosine similarities. The similarity
            is -1 for a query with no neighbor.
        """
        neighbor_indices = np.zeros(len(queries), np.int64)
        best_similarities = np.full(len(queries), -1, np.float32)
        for cell_index, cell_queries in enumerate(self._assign_queries_to_cells(queries)):
            member_indices = np.flatnonzero(self.cell_indices == cell_index)
            if not len(member_indices):
                continue
            member_vectors = self.vectors[member_indices].T
            member_groups = groups[member_indices]
            for start in range(0, len(cell_queries), _BATCH_SIZE):
                batch = cell_queries[start : start + _BATCH_SIZE]
                similarities = queries[batch] @ member_vectors
                # Subtracting 2 ranks the members of a query's group below every other vector.
                query_groups = groups[query_indices[batch]]
                overlap_indices = np.flatnonzero(np.isin(query_groups, member_groups))
                is_same_group = query_groups[overlap_indices, None] == member_groups
                similarities[overlap_indices] -= 2 * is_same_group
                best_columns = similarities.argmax(axis=1)
                max_similarities = similarities[np.arange(len(batch)), best_columns]
                is_closer = max_similarities > best_similarities[batch]
                neighbor_indices[batch[is_closer]] = member_indices[best_columns[is_closer]]
                best_similarities[batch[is_closer]] = max_similarities[is_closer]
        return neighbor_indices, best_similarities

    def _assign_queries_to_cells(self, queries: Floats) -> list[Ints]:
        """Return, for each cell, the indices of the `queries` that probe it."""
        probe_count = min(_PROBE_COUNT, len(self.centroids))
        probed_cells = _find_nearest_centroids(queries, self.centroids, probe_count).ravel()
        sort_order = np.argsort(probed_cells, kind="stable")
        boundaries = np.searchsorted(probed_cells[sort_order], np.arange(1, len(self.centroids)))
        return np.split(sort_order // probe_count, boundaries)


def _find_nearest_centroids(vectors: Floats, centroids: Floats, k: int) -> Ints:
    """Return the unsorted (N, k) indices of the `k` `centroids` nearest to each of `vectors`."""
    batch_results = []
    for start in range(0, len(vectors), _BATCH_SIZE):
        similarities = vectors[start : start + _BATCH_SIZE] @ centroids.T
        batch_results.append(np.argpartition(similarities, -k)[:, -k:].astype(np.int16))
    return np.concatenate(batch_results)
