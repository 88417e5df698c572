"""Assemble the files of `paper/` for one dataset or for a suite."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from vlbench.analysis.aggregation.loader import LeaderboardData
from vlbench.analysis.aggregation.method_results import KEY_PREFIX_LENGTH
from vlbench.analysis.aggregation.suites import SuiteResults
from vlbench.analysis.aggregation.tracks import Track
from vlbench.report import suite_page
from vlbench.report.charts import Chart, HeatMap, ImageFormat, hash_chart
from vlbench.report.document import Block, Document, Figure, Table
from vlbench.report.file_writer import (
    PAPER_DIRECTORY,
    DeferredFile,
    GeneratedFiles,
    format_paper_marker,
)
from vlbench.report.formats.latex_tables import TWO_COLUMN_ARTICLE_STYLES, render_table_floats
from vlbench.report.formats.latex_text import escape_breakable
from vlbench.report.paper import methods_section
from vlbench.report.paper.references import render_bibtex
from vlbench.report.sections.base_to_novel import build_base_to_novel_section
from vlbench.report.sections.external_validation import build_external_tables
from vlbench.report.sections.flags import EXTRA_INPUTS_HEADER, FLAG_SEPARATOR, NOTES_HEADER
from vlbench.report.sections.metric_tables import build_clinical_table
from vlbench.report.sections.ranking import build_score_table
from vlbench.report.sections.subgroups import build_subgroup_tables
from vlbench.report.sections.summary import build_ranking_table
from vlbench.report.text_formatting import TRACK_NAMES
from vlbench.utils.hashing import hash_values
lazy from vlbench.report.plotting import draw_chart

type _NamedTable = tuple[str, Table]
"""A file stem and its table."""

_COLUMN_WIDTH_INCHES = 3.2
_PAGE_WIDTH_INCHES = 6.5
_MAX_SLUG_LENGTH = 40
_UNICODE_MACRO = r"\providecommand{\unicode}[2]{\ifdefined\Uchar#2\else[U+#1]\allowbreak\fi}"


@dataclass(frozen=True)
class _FigureFile(DeferredFile):
    """A PDF or PNG figure whose metadata contain a digest of its data."""

    figure: Figure
    image_format: ImageFormat
    digest: str

    @property
    def name(self) -> str:
        return f"{self.figure.name}.{self.image_format}"

    def is_up_to_date(self, existing_content: bytes) -> bool:
        return self.digest.encode() in existing_content

    def render_content(self, existing_content: bytes) -> bytes:
        chart = self.figure.chart
        width = _PAGE_WIDTH_INCHES if _is_full_width(chart) else _COLUMN_WIDTH_INCHES
        description = f"{format_paper_marker(self.name)} Data: {self.digest}"
        return draw_chart(chart, self.image_format, width, description)


def build_paper_files(document: Document, leaderboard: LeaderboardData) -> GeneratedFiles:
    """Return the `paper/` files of one dataset, with the figures of its page `document`."""
    groups = leaderboard.primary_groups
    if not groups:
        return {}
    tables = _extract_tables("base-to-novel", build_base_to_novel_section({"": leaderboard}))
    for group in groups:
        key_suffix = f"-{group.key[:KEY_PREFIX_LENGTH]}" if len(groups) > 1 else ""
        for track in leaderboard.tracks[group]:
            for stem, table in _iter_track_tables(leaderboard, track):
                tables.append((f"{stem}-{track.name}{key_suffix}", table))
    return _build_files(document, tables, _build_paragraph([leaderboard], is_suite=False))


def build_suite_paper_files(
    document: Document, suite: SuiteResults, leaderboards: suite_page.SuiteLeaderboards
) -> GeneratedFiles:
    """Return the `paper/` files of a suite, with the figures of its page `document`."""
    ranked_leaderboards = [
        leaderboard
        for name, leaderboard in leaderboards.items()
        if leaderboard and name in suite.dataset_names
    ]
    if not ranked_leaderboards:
        return {}
    tables = _extract_tables("base-to-novel", build_base_to_novel_section(leaderboards))
    tables += _iter_suite_tables(suite)
    return _build_files(document, tables, _build_paragraph(ranked_leaderboards, is_suite=True))


def _build_paragraph(
    leaderboards: Sequence[LeaderboardData], *, is_suite: bool
) -> list[methods_section.TextSpan]:
    primary_groups = [group for leaderboard in leaderboards for group in leaderboard.primary_groups]
    external_groups = [
        group
        for leaderboard in leaderboards
        for group in leaderboard.grouped_results.comparison_groups
        if group.split.test_set
    ]
    return methods_section.build_methods_paragraph(
        primary_groups, external_groups, is_suite=is_suite
    )


def _iter_track_tables(leaderboard: LeaderboardData, track: Track) -> Iterator[_NamedTable]:
    for stem, table in _extract_tables("ranking", build_ranking_table(track.main_budget_group)):
        yield stem, _add_track_name(table, track.name)
    yield "scores", build_score_table(track, track.comparison_group.metric)
    yield "clinical", build_clinical_table(track)
    yield from _extract_tables("elsewhere", build_external_tables(leaderboard, track))
    for attribute_name in leaderboard.report_config.by:
        blocks = build_subgroup_tables(track, attribute_name)
        tables = (block for block in blocks if isinstance(block, Table))
        slug = _make_slug(attribute_name)
        yield from zip((f"by-{slug}", f"gaps-{slug}"), tables, strict=False)


def _iter_suite_tables(suite: SuiteResults) -> Iterator[_NamedTable]:
    for main_ranking in suite_page.list_main_rankings(suite):
        track_name = main_ranking.track_name
        tables = {
            "overall": suite_page.build_overall_table(main_ranking),
            "grid": suite_page.build_dataset_table(main_ranking, suite),
            "scores": suite_page.build_mean_score_table(main_ranking, suite),
        }
        for stem, table in tables.items():
            yield f"{stem}-{track_name}", _add_track_name(table, track_name)


def _add_track_name(table: Table, track_name: str) -> Table:
    """Return `table` with `track_name` prefixed to the title, except for the image-only track."""
    if track_name == "image":
        return table
    return replace(table, title=f"{TRACK_NAMES[track_name]}. {table.title}")


def _extract_tables(stem: str, blocks: Iterable[Block]) -> list[_NamedTable]:
    return [(stem, block) for block in blocks if isinstance(block, Table)]


def _make_slug(text: str) -> str:
    """Return the lowercase ASCII words of `text` joined by hyphens, or else a digest of `text`."""
    slug = "-".join(re.findall("[a-z0-9]+", text.lower()))[:_MAX_SLUG_LENGTH]
    return slug or hash_values(text)[:KEY_PREFIX_LENGTH]


def _convert_flags_to_footnotes(table: Table) -> Table:
    """Return `table` with its flag columns replaced by one column of footnote numbers."""
    first_flag_index = len(table.columns)
    for header in (NOTES_HEADER, EXTRA_INPUTS_HEADER):
        if table.columns[first_flag_index - 1] == header:
            first_flag_index -= 1
    if first_flag_index == len(table.columns):
        return table
    footnote_numbers: dict[str, int] = {}
    rows = []
    for row in table.rows:
        flags = [
            flag
            for cell in row[first_flag_index:]
            for flag in str(cell).split(FLAG_SEPARATOR)
            if flag
        ]
        for flag in flags:
            footnote_numbers.setdefault(flag, len(footnote_numbers) + 1)
        numbers = ", ".join(str(footnote_numbers[flag]) for flag in flags)
        rows.append([*row[:first_flag_index], numbers])
    footnotes = "; ".join(f"({number}) {flag}" for flag, number in footnote_numbers.items())
    return replace(
        table,
        columns=[*table.columns[:first_flag_index], NOTES_HEADER],
        rows=rows,
        note=f"{NOTES_HEADER}: {footnotes}. {table.note}",
    )


def _build_files(
    document: Document, tables: Sequence[_NamedTable], paragraph: Sequence[methods_section.TextSpan]
) -> GeneratedFiles:
    floats_by_stem = _render_tables(tables, _make_slug(document.label or document.title))
    references = methods_section.collect_references(paragraph)
    reminder = methods_section.format_citation_reminder(paragraph)
    latex_sources = {f"{stem}.tex": latex for stem, latex in floats_by_stem.items()} | {
        "methods.tex": methods_section.render_latex_paragraph(paragraph),
        "example.tex": _render_example(floats_by_stem, document.figures, bool(references)),
        "references.bib": render_bibtex(references, reminder),
    }
    files: GeneratedFiles = {
        file_name: _add_header(file_name, source) for file_name, source in latex_sources.items()
    }
    plain_text = methods_section.render_text_paragraph(paragraph)
    files["methods.txt"] = f"{format_paper_marker('methods.txt')}\n\n{plain_text}"
    for figure in document.figures:
        digest = hash_chart(figure.chart)
        for figure_file in (_FigureFile(figure, "pdf", digest), _FigureFile(figure, "png", digest)):
            files[figure_file.name] = figure_file
    return {f"{PAPER_DIRECTORY}/{file_name}": content for file_name, content in files.items()}


def _render_tables(tables: Sequence[_NamedTable], label_prefix: str) -> dict[str, str]:
    """Return the LaTeX of the non-empty `tables` by file stem, with duplicate stems numbered."""
    floats_by_stem: dict[str, str] = {}
    for base_stem, table in tables:
        if not table.rows:
            continue
        stem = base_stem
        occurrence = 1
        while stem in floats_by_stem:
            occurrence += 1
            stem = f"{base_stem}-{occurrence}"
        floats_by_stem[stem] = render_table_floats(
            _convert_flags_to_footnotes(table.drop_bar_columns()),
            TWO_COLUMN_ARTICLE_STYLES,
            label=f"tab:{label_prefix}-{stem}",
        )
    return floats_by_stem


def _add_header(file_name: str, source: str) -> str:
    """Return `source` with the marker of `file_name` and any required macros prepended."""
    lines = [f"% {format_paper_marker(file_name)}"]
    if r"\unicode" in source:
        is_bibtex = file_name.endswith(".bib")
        lines.append(f"@preamble{{{{{_UNICODE_MACRO}}}}}" if is_bibtex else f"{_UNICODE_MACRO}%")
    return "\n".join([*lines, source])


def _render_example(
    table_stems: Iterable[str], figures: Sequence[Figure], has_references: bool
) -> str:
    """Return the LaTeX of a two-column article that includes `table_stems` and `figures`."""
    lines = [
        r"\documentclass[twocolumn]{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        r"\input{methods}",
    ]
    if has_references:
        lines += [r"\bibliographystyle{unsrt}", r"{\raggedright\bibliography{references}}"]
    lines += [rf"\input{{{stem}}}" for stem in table_stems]
    for figure in figures:
        environment = "figure*" if _is_full_width(figure.chart) else "figure"
        lines += [
            rf"\begin{{{environment}}}[tp]\includegraphics[width=\linewidth]{{{figure.name}}}",
            rf"\sloppy\caption{{{escape_breakable(figure.caption)}}}\end{{{environment}}}",
        ]
    lines.append(r"\end{document}")
    return "\n".join(lines) + "\n"


def _is_full_width(chart: Chart) -> bool:
    """Return whether `chart` spans both columns of a two-column article."""
    if isinstance(chart, HeatMap):
        return len(chart.class_names) > 8
    return len(chart.panels) > 2
