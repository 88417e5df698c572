import pytest

from tests import fakes
from tests.commands.helpers import update_manifest


@pytest.fixture
def external_scans(tmp_path):
    """The manifest of a dataset with the classes and paths of `scans`, but other patients."""
    manifest_path = fakes.write_scans(tmp_path / "external", seed=1)
    return update_manifest(
        manifest_path, lambda _, row: {"patient_id": row["patient_id"].replace("secret", "x")}
    )
