"""Tests of the manual's code examples, links, quoted results and generated pages."""

import inspect
import re
import runpy
import shlex
import sys

import pandas as pd
import pytest
import typer
from markdown_it import MarkdownIt

import vlbench
from tests.docs_helpers import (
    DOCS_DIRECTORY,
    REPOSITORY_ROOT,
    read_code_blocks,
    read_commands,
    stub_hub_models,
)
from vlbench.cli.app import app
from vlbench.config.schema import load_config
from vlbench.planning.method_grid import build_method_grids
from vlbench.registry.discovery import Registry

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])
SUITE_DIRECTORY = REPOSITORY_ROOT / "leaderboards" / "five-sets"
README_PATH = REPOSITORY_ROOT / "README.md"


@pytest.fixture(scope="module")
def generator_namespace():
    """The global variables of `docs/generate.py`."""
    return runpy.run_path(str(DOCS_DIRECTORY / "generate.py"))


def list_heading_anchors(page_path):
    """Return the anchor that GitHub generates for each heading in `page_path`."""
    headings = re.findall(r"(?m)^#+ (.*)", page_path.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_plugin_tutorial_runs(cli, tmp_path, monkeypatch):
    stub_hub_models(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    adapter_source, notebook_source, _ = read_code_blocks("plugins.md", "python")
    assert len(adapter_source.splitlines()) < 25
    (tmp_path / "blend.py").write_text(adapter_source)
    for command_line in read_code_blocks("plugins.md", "sh")[0].splitlines():
        result = cli(*shlex.split(command_line)[1:])
        assert result.code == 0, result
    (summary_path,) = tmp_path.glob("*/summary.csv")
    assert set(pd.read_csv(summary_path).adapter) == {"blend", "blend:text=0.9", "prototype"}

    namespace = {}
    exec(notebook_source, namespace)
    del sys.modules["blend"]
    (leaderboard,) = [
        value for value in namespace.values() if isinstance(value, vlbench.Leaderboard)
    ]
    scores = leaderboard.to_frame()
    assert set(scores.adapter) == {"blend:text=0.2", "prototype"}
    assert scores[scores.adapter == "blend:text=0.2"].auc.min() > 0.8


def test_example_benchmark_file_expands_selector_sweep(tmp_path):
    (config_text,) = read_code_blocks("benchmarks.md", "toml")
    config_path = tmp_path / "benchmark.toml"
    config_path.write_text(config_text)
    registry = Registry()
    config = load_config(registry, config_path, {})
    _, sweep_grid = build_method_grids(registry, config, vlbench.Runtime())
    selector_labels = [selector.label for selector in sweep_grid.selectors]
    assert selector_labels == ["random:k=1", "random:k=4", "random"]


def test_generated_pages_are_up_to_date(generator_namespace):
    for page_path, expected_text in generator_namespace["render_pages"]().items():
        actual_text = page_path.read_text(encoding="utf-8")
        assert actual_text == expected_text, f"Run `python docs/generate.py` to update {page_path}."


def test_render_docstring_converts_google_sections_to_markdown(generator_namespace):
    docstring = inspect.cleandoc(
        """Scale a value.

        >>> scale_value(2)
        4

        Args:
            value: An int | float, described
                on two lines: this is the second.
            factor: The multiplier.

        Returns:
            The product of
            both arguments.

        Raises:
            ConfigError: If `factor` is 0.
        """
    )
    assert list(generator_namespace["render_docstring"](docstring)) == [
        "Scale a value.",
        "| Parameter | Description |\n"
        "| --- | --- |\n"
        "| `value` | An int \\| float, described on two lines: this is the second. |\n"
        "| `factor` | The multiplier. |",
        "**Returns:** The product of both arguments.",
        "**Raises:**",
        "- `ConfigError`: If `factor` is 0.",
        "```pycon\n>>> scale_value(2)\n4\n```",
    ]


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_relative_links_resolve(page_path):
    markdown = page_path.read_text(encoding="utf-8")
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", markdown):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), relative_path
        if anchor:
            assert anchor in list_heading_anchors(target_path), relative_path


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_documented_command_lines_parse(page_path):
    command_lines = [command.command_line for command in read_commands(page_path)]
    # An independent Markdown parser confirms that `read_commands` missed no command.
    tokens = MarkdownIt().parse(page_path.read_text(encoding="utf-8"))
    fenced_code = "".join(
        token.content for token in tokens if token.type == "fence" and token.info != "text"
    )
    assert len(command_lines) == len(re.findall(r"(?m)^(?:\$ )?vlbench ", fenced_code))
    for command_line in command_lines:
        command = typer.main.get_command(app)
        arguments = shlex.split(command_line, comments=True)[1:]
        while arguments and arguments[0] in getattr(command, "commands", {}):
            command = command.commands[arguments.pop(0)]
        command.make_context("vlbench", arguments)
        has_unknown_subcommand = bool(arguments) and hasattr(command, "commands")
        assert not has_unknown_subcommand, command_line


@pytest.mark.parametrize("benchmark_name", ["chexpert5x200", "openi", "openi-reports"])
def test_committed_leaderboard_config_matches_builtin_benchmark(benchmark_name):
    committed_path = REPOSITORY_ROOT / "leaderboards" / benchmark_name / "benchmark.toml"
    builtin_path = Registry().get_benchmarks()[benchmark_name]
    assert committed_path.read_bytes() == builtin_path.read_bytes()


def test_readme_headline_matches_suite_page():
    """`vlbench leaderboard --check` in turn verifies the page against the stored predictions."""
    output = dict(read_commands(README_PATH))["vlbench leaderboard leaderboards/five-sets"]
    *_, headline, _ = output.split("...\n")
    suite_page = (SUITE_DIRECTORY / "README.md").read_text(encoding="utf-8")
    assert " ".join(headline.split()) in suite_page.replace("**", "")


def test_readme_comparison_matches_suite_scores():
    scores = pd.read_csv(SUITE_DIRECTORY / "overall.csv").query("shots > 0")
    mean_aucs = scores.groupby(["backbone", "adapter"]).auc.mean()
    assert mean_aucs.drop("auto", level="adapter").idxmax() == ("dinov2", "gda")
    expected_points = 100 * (mean_aucs["dinov2", "auto"] - mean_aucs["dinov2", "gda"])
    command_line = "vlbench compare leaderboards/five-sets dinov2/auto dinov2/gda"
    output = dict(read_commands(README_PATH))[command_line]
    assert f"is {expected_points:+.2f} percentage points" in " ".join(output.split())
