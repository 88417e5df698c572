"""Random crops and flips of training images."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vlbench
from tests import fakes
from vlbench import ConfigError, Spec
from vlbench.io.images.augmentation import RandomCrop

COORDINATE_IMAGE = Image.fromarray(
    np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
)
"""An image whose red and green channels contain each pixel's row and column index."""
RECORDED_EPISODES = []


@dataclass(frozen=True)
class SpyAdapter(vlbench.AugmentingAdapter):
    def fit(self, episode):
        RECORDED_EPISODES.append(episode)
        return fakes.ClassMeanAdapter().fit(episode)


@given(st.text(max_size=3), st.integers(0, 99), st.floats(0.08, 1), st.booleans())
def test_random_crop_respects_area_aspect_ratio_and_flip(
    source_hash, crop_index, min_area_fraction, is_mirrored
):
    crop = RandomCrop(None, source_hash, crop_index, min_area_fraction, is_mirrored)
    row_indices, column_indices, _ = map(np.asarray, crop.transform_image(COORDINATE_IMAGE).split())
    height = np.ptp(row_indices) + 1.0
    width = np.ptp(column_indices) + 1.0
    assert height * width / 256**2 > min_area_fraction - 0.02
    assert 0.72 < width / height < 1.39
    assert (column_indices[0, 0] > column_indices[0, -1]) == is_mirrored
    assert row_indices[0, 0] < row_indices[-1, 0]


def test_augmentations_are_appended_in_order_and_cached(run_benchmark, pop_events, tmp_path):
    RECORDED_EPISODES.clear()
    spec = Spec("spy", SpyAdapter(views=2, crop=1, flip=True), needs=("pooled", "validation"))
    run_benchmark(adapters=spec, shots=2)
    assert len(RECORDED_EPISODES) == 2
    for episode in RECORDED_EPISODES:
        originals, flipped_views, unflipped_views = episode.train.pooled.reshape(3, 6, 6, 6)
        np.testing.assert_allclose(flipped_views, originals[..., ::-1], atol=1e-6)
        np.testing.assert_array_equal(unflipped_views, originals)
        assert (episode.train.labels.reshape(3, 6) == episode.train.labels[:6]).all()
        assert episode.views == 2
        assert len(episode.val) == 6

    pop_events()
    run_benchmark(adapters=spec, shots=2, out=tmp_path / "rerun")
    assert len(RECORDED_EPISODES) == 4
    assert not [event for event in pop_events() if event.startswith("images")]


def test_label_count_excludes_augmentations(run_benchmark, tmp_path):
    adapters = [
        f"linear-probe:{fakes.FAST_PROBE_PARAMS},views={view_count}" for view_count in (0, 3)
    ]
    run_benchmark(adapters=adapters, shots=2)
    summary_rows = fakes.read_rows(tmp_path / "out/summary.csv")
    assert [float(row["labels"]) for row in summary_rows if row["backbone"]] == [12, 12]


def test_run_rejects_augmentation_of_precomputed_features(run_benchmark, scans, tmp_path):
    feature_path = tmp_path / "features.npz"
    vlbench.encode(scans, "pixels", feature_path, plugins=[fakes.PLUGIN_PATH])
    with pytest.raises(ConfigError, match="views=0"):
        run_benchmark(backbones=f"precomputed:file={feature_path}", adapters="linear-probe:views=1")


def test_run_rejects_flip_without_views(run_benchmark):
    with pytest.raises(ConfigError, match="flip=true"):
        run_benchmark(adapters="cross-modal:flip=true")
