"""Approximate nearest-neighbor search with an inverted file index."""

import numpy as np

from vlbench import unit
from vlbench.data.duplicates import ivf_index


def test_find_nearest_returns_the_closest_vector_outside_the_query_group(monkeypatch):
    monkeypatch.setattr(ivf_index, "_MEAN_CELL_SIZE", 20)
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((1000, 64), np.float32)
    vectors = unit(np.concatenate([sources, sources + 0.3 * rng.permutation(sources)]))
    index = ivf_index.IvfIndex.from_vectors(vectors)
    assert len(index.centroids) == 100

    query_indices = np.arange(2000)
    neighbor_indices, _ = index.find_nearest(vectors, query_indices, query_indices)
    assert (neighbor_indices == (query_indices + 1000) % 2000).mean() > 0.99

    group_ids = query_indices % 1000
    neighbor_indices, _ = index.find_nearest(vectors, query_indices, group_ids)
    assert (neighbor_indices % 1000 != group_ids).all()
