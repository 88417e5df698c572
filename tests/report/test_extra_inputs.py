"""A method's extra inputs are shown wherever its score is."""

import pytest

import vlbench
from tests.report.leaderboard_factory import SimulatedLeaderboard, make_component, make_method
from vlbench.analysis.aggregation.loader import load_leaderboard
from vlbench.analysis.statistics.contrasts import compute_contrasts
from vlbench.report.document import Details, Figure, Number, Table
from vlbench.report.page import build_overview, build_page

LAYER_KEYS = {"layers": "hash"}


@pytest.fixture
def directory(tmp_path):
    """A leaderboard whose best method, `deep`, reads intermediate layers."""
    simulation = SimulatedLeaderboard(tmp_path, attributes={"sex": ["F", "F", "M", "M"] * 30})
    simulation.add_results(make_method("deep", input_keys=LAYER_KEYS), 2)
    simulation.add_results(make_method("probe"), 1)
    simulation.write_config(by=["sex"])
    simulation.write_manifest()
    return tmp_path


def iter_blocks(blocks):
    for block in blocks:
        yield from iter_blocks(block.blocks) if isinstance(block, Details) else [block]


@pytest.mark.parametrize("build_blocks", [build_overview, lambda data: build_page(data).blocks])
def test_every_table_of_scores_shows_intermediate_layers(directory, build_blocks):
    tables = [
        block
        for block in iter_blocks(build_blocks(load_leaderboard(directory)))
        if isinstance(block, Table)
    ]
    checked_titles = set()
    for table in tables:
        for row in table.rows:
            has_score = any(isinstance(cell, Number) and cell.style != "count" for cell in row)
            if has_score and "net / deep" in row:
                assert "intermediate layers" in f"{row[-2:]} {table.note}", table.title
                checked_titles.add(table.title)
            elif "net / probe" in row:
                assert "intermediate layers" not in row
    assert len(checked_titles) >= 2


def test_headline_and_curves_show_intermediate_layers(directory):
    blocks = build_page(load_leaderboard(directory)).blocks
    curves = next(block for block in blocks if isinstance(block, Figure))
    for text in (blocks[0].text, curves.caption):
        assert "Extra inputs of deep: intermediate layers." in text


def test_marks_and_methods_paragraph_show_intermediate_layers(directory):
    rows = vlbench.leaderboard(directory, formats=["paper"]).rows
    assert {row["adapter"]: row["marks"] for row in rows} == {"deep": "layers", "probe": ""}
    paragraph = " ".join((directory / "paper/methods.txt").read_text().split())
    assert "intermediate layers were used by deep." in paragraph


def test_compare_shows_intermediate_layers(directory, cli):
    output = " ".join(cli("compare", directory, "deep", "probe").out.split())
    assert "net / deep is flagged: intermediate layers." in output


def test_control_has_the_same_features(tmp_path):
    simulation = SimulatedLeaderboard(tmp_path)
    for suffix, params in {"": {}, ":features=layers": {"features": "layers"}}.items():
        for name, control in {"probe": "", "with-text": "probe"}.items():
            adapter = make_component(name + suffix, params=params, control=control)
            simulation.add_results(make_method(adapter), 1)
    (contrast,) = compute_contrasts(load_leaderboard(tmp_path).primary_groups[0])
    assert {
        (difference.method_results.head_label, difference.control_results.head_label)
        for difference in contrast.differences
    } == {("with-text", "probe"), ("with-text:features=layers", "probe:features=layers")}
