"""All first-party components pass the conformance checks.

Components that need weights or data files are checked in the tests of their plugin, which have the
required fixtures.
"""

import pytest

import vlbench
from tests import fakes
from vlbench import testing

CHECKED_IN_PLUGIN_TESTS = {"berthop", "berthop-paper"}
FAST_PARAMETERS = {
    **dict.fromkeys(["linear-probe", "cross-modal"], ":steps=200"),
    **dict.fromkeys(["coop", "kgcoop", "prograd", "biomedcoop"], ":epochs=3,batch_size=32"),
    **dict.fromkeys(["clip-lora", "layer-norm", "partial-fine-tuning"], ":steps=3"),
}
METHODS = [
    (entry.kind, entry.spec.name)
    for entry in vlbench.list_components()
    if entry.kind in ("adapter", "selector")
    and entry.package == "vlbench"
    and entry.spec.name not in CHECKED_IN_PLUGIN_TESTS
]


@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_adapter_or_selector_conforms(kind, name):
    testing.assert_conforms(name + FAST_PARAMETERS.get(name, ""), kind=kind)


def test_datasets_conform(scans):
    testing.assert_conforms("digits:per_class=5")
    testing.assert_conforms("manifest", data=scans)
    testing.assert_conforms("folder", data=scans.parent)


def test_precomputed_backbone_conforms(scans, tmp_path):
    features_path = tmp_path / "features.npz"
    vlbench.encode(scans, "pixels", features_path, plugins=[fakes.PLUGIN_PATH])
    testing.assert_conforms(f"precomputed:file={features_path}", data=scans)
