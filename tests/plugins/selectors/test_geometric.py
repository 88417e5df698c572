"""Tests of the `diverse` and `nearest` prompt selectors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vlbench import Episode, Examples, Prompts
from vlbench_selectors.geometric import DiversePrompts, NearestPrompts


def create_vectors(*angles_degrees):
    """Create 2-D vectors at these angles, with different norms."""
    angles = np.radians(angles_degrees)
    norms = 1 + np.arange(len(angles))[:, None]
    return (norms * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.float32)


def select_prompts(selector, pools, image_features, targets):
    class_names = tuple("abc"[: len(pools)])
    prompts = Prompts(class_names, tuple(("text",) * len(pool) for pool in pools), tuple(pools))
    examples = Examples(pooled=image_features, targets=np.array(targets, np.float32))
    episode = Episode(classes=class_names, train=examples, val=examples, prompts=prompts)
    return [indices.tolist() for indices in selector.select(episode, adapter=None)]


def test_diverse_samples_farthest_points_from_central_prompt():
    pools = [create_vectors(0, 5, 40, 44, 70, 100)]
    assert select_prompts(DiversePrompts(k=4), pools, create_vectors(0), [[1]]) == [[3, 5, 0, 4]]


def test_diverse_selects_distinct_prompts_before_duplicates():
    pool = np.tile(create_vectors(0, 50, 80), (3, 1))
    (indices,) = select_prompts(DiversePrompts(k=3), [pool], create_vectors(0), [[1]])
    assert sorted(indices) == [0, 1, 2]


def test_nearest_ranks_prompts_by_similarity_to_class_images():
    pools = [create_vectors(0, 30, 60, 90)] * 3
    targets = [[1, 0, 0], [1, 0, 0], [0, 1, 0]]
    selections = select_prompts(NearestPrompts(k=2), pools, create_vectors(10, 40, 85), targets)
    assert selections[:2] == [[1, 0], [3, 2]]
    assert sorted(selections[2]) == [1, 2]


def test_nearest_uses_multilabel_image_for_all_its_findings():
    pools = [create_vectors(0, 45, 90)] * 2
    targets = [[1, 1], [0, 1]]
    assert select_prompts(NearestPrompts(k=1), pools, create_vectors(0, 90), targets) == [[0], [1]]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=15), st.integers(1, 12))
def test_selectors_return_unique_indices_with_duplicates_in_order(vector_ids, k):
    vectors = np.random.default_rng(0).normal(size=(6, 37)).astype(np.float32)
    for selector in (DiversePrompts(k), NearestPrompts(k)):
        (indices,) = select_prompts(selector, [vectors[vector_ids]], vectors[5:], [[1]])
        assert len(set(indices)) == len(indices) == min(k, len(vector_ids))
        for vector_id in set(vector_ids):
            duplicate_indices = np.flatnonzero(np.equal(vector_ids, vector_id)).tolist()
            selected_indices = [i for i in indices if vector_ids[i] == vector_id]
            assert selected_indices == duplicate_indices[: len(selected_indices)]
