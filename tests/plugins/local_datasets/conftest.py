import pytest

from vlbench_local_datasets.manifest_dataset import ManifestDataset


@pytest.fixture
def load_manifest(tmp_path):
    """Return a function that writes lines to `m.csv`, and loads it with the given parameters."""

    def write_and_load(*lines, **parameters):
        manifest_path = tmp_path / "m.csv"
        manifest_path.write_text("\n".join(lines), encoding="utf-8")
        return ManifestDataset(**parameters).load(manifest_path)

    return write_and_load
