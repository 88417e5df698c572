"""Reading and validating the shards of a feature store."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlbench.features.feature_store import FeatureStore
from vlbench.utils.hashing import hash_values

MEMORY_MAPS_PATH = Path("/proc/self/maps")


@given(st.lists(st.integers(0, 29)))
def test_get_features_preserves_index_order_across_shards(tmp_path_factory, indices):
    features = np.arange(30 * 6, dtype=np.float32).reshape(30, 2, 3)
    keys = [hash_values(index) for index in range(30)]
    directory = tmp_path_factory.mktemp("store")
    for shard_slice in (slice(0, 12), slice(10, 30)):
        FeatureStore(directory).add(keys[shard_slice], features[shard_slice])
    stored_features = FeatureStore(directory).get_features(keys)
    np.testing.assert_array_equal(stored_features[np.array(indices, int)], features[indices])


@pytest.mark.skipif(not MEMORY_MAPS_PATH.exists(), reason="requires /proc/self/maps")
def test_corrupt_shard_is_unmapped_before_deletion(tmp_path, monkeypatch):
    FeatureStore(tmp_path).add(["a"], np.ones((1, 4), np.float32))
    (shard_path,) = tmp_path.glob("*.npy")
    shard_path.write_bytes(shard_path.read_bytes()[:-1] + b"\0")
    original_unlink = os.unlink

    def unlink_if_unmapped(path):
        """Emulate Windows, which cannot delete a memory-mapped file."""
        assert str(path) not in MEMORY_MAPS_PATH.read_text()
        original_unlink(path)

    monkeypatch.setattr(os, "unlink", unlink_if_unmapped)
    assert FeatureStore(tmp_path).find_missing_keys(["a"]) == {"a"}
    assert not shard_path.exists()
