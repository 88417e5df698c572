"""Union-find over integer-coded partitions."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from vlbench.data.partitions import merge_groups


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1, max_size=40))
def test_merge_groups_matches_scipy_connected_components(index_pairs):
    edges = np.array(index_pairs)
    adjacency = coo_array((np.ones(len(edges)), edges.T), (30, 30))
    _, component_ids = csgraph.connected_components(adjacency)
    expected = [component_ids.tolist().index(component_id) for component_id in component_ids]
    assert merge_groups(np.arange(30), edges).tolist() == expected
