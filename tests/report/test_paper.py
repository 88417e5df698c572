"""`paper/`: LaTeX tables that fit the page, figures, the methods paragraph and its references."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.report.leaderboard_factory import (
    SimulatedLeaderboard,
    create_example_results,
    make_component,
    make_method,
)
from tests.report.test_formats import SPECIAL_NAMES, requires_latex
from vlbench import CheckFailed, OutputError, leaderboard
from vlbench.report import leaderboard_files
from vlbench.report.paper.references import find_inline_citations, parse_citations
from vlbench.results.records import SuiteManifest

LONG_BACKBONE_NAME = (
    "hf:model=some-organization/a-long-name-patch16-224,revision=0123456789abcdef0123456789"
)


def compile_example(paper_directory, class_options="twocolumn"):
    """Compile `example.tex` with `class_options`, and return the log of the last pass."""
    source = (paper_directory / "example.tex").read_text(encoding="utf-8")
    source = source.replace("[twocolumn]", f"[{class_options}]")
    (paper_directory / "article.tex").write_text(source, encoding="utf-8")
    latex_command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "article"]
    commands = [latex_command]
    if "bibliography" in source and not (paper_directory / "article.bbl").exists():
        commands += [["bibtex", "article"], latex_command, latex_command]
    for command in commands:
        process = subprocess.run(
            command, cwd=paper_directory, capture_output=True, errors="replace"
        )
        assert process.returncode == 0, process.stdout[-2000:]
        assert "Warning--" not in process.stdout, process.stdout[-2000:]
    return process.stdout


def find_latex_warnings(log):
    return re.findall(r"(?:Overfull|Float too large|Citation .* undefined|multiply defined).*", log)


@requires_latex
def test_paper_with_long_and_special_names_fits_page(tmp_path):
    adapter_names = [*SPECIAL_NAMES, "W" * 60, "«Þ» Ąę Łš"]
    adapter_names += [f"adapter-{index}:steps=10" for index in range(11)]
    simulation = SimulatedLeaderboard(
        tmp_path,
        classes=SPECIAL_NAMES,
        attributes={"sex_#": SPECIAL_NAMES * 20},
        source=SPECIAL_NAMES[3],
    )
    for index, name in enumerate(adapter_names):
        adapter = make_component(name, citation=f"{name} {{; Doe et al., On {name}, Venue 2020")
        for backbone in (LONG_BACKBONE_NAME, "$x^$"):
            method = make_method(adapter, None, backbone)
            simulation.add_results(method, index / 9, (1, 2, 4, 8, 16, "all"), range(2))
    simulation.write_config(name=SPECIAL_NAMES[3], by=["sex_#"])
    leaderboard(tmp_path, formats=["paper"])
    for class_options in ("twocolumn", "twocolumn,12pt,a4paper"):
        assert find_latex_warnings(compile_example(tmp_path / "paper", class_options)) == []
    ranking_source = (tmp_path / "paper/ranking-image.tex").read_text(encoding="utf-8")
    assert ranking_source.count("revision=") == len(adapter_names) == 19
    assert (tmp_path / "paper/gaps-sex-image.tex").is_file()


@requires_latex
def test_suite_paper_with_twelve_datasets_fits_page(tmp_path, monkeypatch):
    # Only the suite's `paper/` is under test, and the figures of twelve datasets are slow to draw.
    monkeypatch.setattr(leaderboard_files, "build_paper_files", lambda *arguments: {})
    dataset_names = [f"a_long_data_set_{index}" for index in range(12)]
    for name in dataset_names:
        simulation = SimulatedLeaderboard(tmp_path / name, name=name, sample_count=30)
        for index in range(38):
            method = make_method(f"adapter-{index}", None, LONG_BACKBONE_NAME)
            simulation.add_results(method, index / 20, [4], range(2))
    manifest = SuiteManifest(datasets=dict.fromkeys(dataset_names, ""))
    (tmp_path / "suite.json").write_text(manifest.model_dump_json())
    summary_rows = leaderboard(tmp_path, formats=["paper"]).rows
    assert find_latex_warnings(compile_example(tmp_path / "paper")) == []
    grid_source = (tmp_path / "paper/grid-image.tex").read_text()
    printed_aucs = sorted(map(float, re.findall(r"(\d\.\d{3})}?\\\\", grid_source)))
    assert printed_aucs == pytest.approx(sorted(row["auc"] for row in summary_rows), abs=6e-4)
    assert r"\label{tab:a-suite-of-12-data-sets-grid-image}" in grid_source


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    simulation = create_example_results(
        directory, source="Scans (Roe et al., Some Journal 2019), CC BY.", notes=("A note.",)
    )
    adapter = make_component("cited", citation="Doe and Poe, A Title, Venue 2021")
    simulation.add_results(make_method(adapter, inputs=("image", "unlabelled")), 1)
    simulation.write_manifest()
    leaderboard(directory, formats=["latex"])
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "leaderboard")


@pytest.mark.parametrize(
    "expected",
    [
        "simulated [1]",
        "A note.",
        "120 training and 120 test images, with 3 mutually exclusive classes",
        "from 60 patients",
        "1 shot and 4 shots, using 5 seeds",
        "6 and 24 labeled images",
        "5 methods",
        "cited [2]",
        "python 3.12.1",
        "[1] Roe et al., Some Journal 2019",
        "[2] Doe and Poe, A Title",
    ],
)
def test_methods_paragraph_describes_results(template_directory, expected):
    assert expected in (template_directory / "paper/methods.txt").read_text()


def test_methods_paragraph_cites_every_bibtex_entry(template_directory):
    bibtex = (template_directory / "paper/references.bib").read_text()
    paragraph = (template_directory / "paper/methods.tex").read_text()
    keys = re.findall(r"@misc{(.*),", bibtex)
    assert len(keys) == 2
    assert re.findall(r"\\cite{(.*?)}", paragraph) == keys
    assert (template_directory / "leaderboard.tex").is_file()


def test_methods_paragraph_names_adapters_that_use_unlabeled_images(run_benchmark, tmp_path):
    run_benchmark(adapters=["auto", "means"])
    leaderboard(tmp_path / "out", formats=["paper"])
    paragraph = " ".join((tmp_path / "out/paper/methods.tex").read_text().split())
    assert "Unlabeled images from the training set were also used by auto." in paragraph


def test_uncited_dataset_gets_reminder(template_directory, tmp_path):
    simulation = SimulatedLeaderboard(tmp_path, name="scans@site")
    simulation.add_results(make_method("probe"), 1, shots=[1])
    leaderboard(tmp_path, formats=["paper"])
    reminder = "Add a citation for each of these datasets: scans"
    assert (tmp_path / "paper/methods.txt").read_text().endswith(f"{reminder}@site.\n")
    assert f"\n% {reminder}(at)site.\n" in (tmp_path / "paper/references.bib").read_text()
    assert "Add a citation" not in (template_directory / "paper/references.bib").read_text()


def test_paper_tables_list_flags_as_footnotes(template_directory):
    source = (template_directory / "paper/ranking-image.tex").read_text()
    assert "Notes: (1) unlabeled images." in source
    assert "Extra inputs" not in source


def test_paper_figures_are_png_and_pdf_with_truetype_fonts(template_directory):
    pdf = (template_directory / "paper/curves-image.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert (template_directory / "paper/curves-image.png").read_bytes().startswith(b"\x89PNG")


def test_up_to_date_paper_does_not_import_matplotlib(directory):
    code = (
        "import sys, vlbench; vlbench.leaderboard(sys.argv[1]); "
        "vlbench.leaderboard(sys.argv[1], check=True); assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, directory], check=True)


def test_check_reports_stale_paper_files(directory):
    SimulatedLeaderboard(directory).add_results(make_method("new"), 5)
    (directory / "current.json").unlink()
    with pytest.raises(CheckFailed) as error:
        leaderboard(directory, check=True)
    for file_name in ("ranking-image.tex", "methods.txt", "curves-image.pdf", "roc-image.png"):
        assert f"paper/{file_name} is out of date" in str(error.value)


def test_paper_export_deletes_obsolete_files_but_not_renamed_copies(directory):
    paper_directory = directory / "paper"
    table_copy = (paper_directory / "ranking-image.tex").copy(paper_directory / "ranking-2.tex")
    figure_copy = (paper_directory / "roc-image.pdf").copy(paper_directory / "roc-report.pdf")
    obsolete_path = paper_directory / "scores-report.tex"
    source = (paper_directory / "scores-image.tex").read_text()
    obsolete_path.write_text(source.replace("scores-image", "scores-report"))
    leaderboard(directory)
    assert table_copy.exists()
    assert figure_copy.exists()
    assert not obsolete_path.exists()


@pytest.mark.parametrize("file_name", ["methods.tex", "roc-image.png"])
def test_paper_export_does_not_overwrite_user_file(directory, file_name):
    path = directory / "paper" / file_name
    path.write_text("user content")
    with pytest.raises(OutputError, match=file_name):
        leaderboard(directory)
    assert path.read_text() == "user content"


def test_check_passes_after_paper_directory_is_deleted(directory):
    shutil.rmtree(directory / "paper")
    leaderboard(directory, check=True)


@pytest.mark.parametrize(
    ("citation", "expected"),
    [
        ("Li et al., Few, Real, MICCAI 2025", ("Li and others", "Few, Real", "MICCAI", "2025")),
        ("Li, Wu and Xie, KAD, Nature 14, 2023", ("Li and Wu and Xie", "KAD", "Nature 14", "2023")),
        ("Li and Lee, NeurIPS 2017", ("Li and Lee", None, "NeurIPS", "2017")),
        ("Li et al., A Title in Words, 2023", ("Li and others", "A Title in Words", None, "2023")),
        ("Li et al., Net 2, arXiv:2002.14786", ("Li and others", "Net 2", None, None)),
        ("Li and Wu, Probes, Algorithm 2", ("Li and Wu", "Probes", None, None)),
    ],
)
def test_parse_citations_extracts_only_stated_fields(citation, expected):
    (reference,) = parse_citations(f"{citation}; ")
    assert tuple(map(reference.fields.get, ("author", "title", "howpublished", "year"))) == expected
    assert reference.fields.get("eprint") == ("2002.14786" if "arXiv" in citation else None)


def test_parse_citations_stores_unrecognized_text_as_note():
    (reference,) = parse_citations("Our lab's wiki, 2020; ")
    assert reference.fields == {"note": "Our lab's wiki, 2020"}


def test_find_inline_citations_extracts_each_work():
    source = "Yang et al., Sets v2, Data 2023, from Xu et al., Cell 2018; Li and Wu, TMI 2019. CC."
    expected = ["Yang et al., Sets v2, Data 2023", "Xu et al., Cell 2018", "Li and Wu, TMI 2019"]
    assert [reference.text for reference in find_inline_citations(source)] == expected
