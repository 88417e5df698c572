"""Draft a methods paragraph: data, split, episodes, components, statistics and versions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vlbench.analysis.aggregation.method_results import ComparisonGroup, MethodResults, sort_shots
from vlbench.report.document import collapse_whitespace
from vlbench.report.formats.latex_text import escape_breakable
from vlbench.report.paper.references import Reference, find_inline_citations, parse_citations
from vlbench.report.sections.provenance import describe_protocol, list_library_versions
from vlbench.report.sections.warnings import list_caveats, list_few_shot_evaluations
from vlbench.report.text_formatting import (
    format_count,
    format_mean_count,
    format_metric,
    format_shots,
    join_names,
)
from vlbench.results.records import METHOD_COMPONENT_KINDS

_OPENING_QUOTE = re.compile(r"(?<= )'(?=\w)")
_DUPLICATES_TEXT = "Patients with a duplicate image in common were treated as a single patient."
_STATISTICS_TEXT = (
    "Scores are means over seeds. Their 95% confidence intervals account for the sampling of both "
    "test patients and seeds. They were computed in closed form from the per-patient influence "
    "function (which for AUC with one image per patient gives DeLong's variance) and the variance "
    "over seeds, using t quantiles and, for proportions, Wilson's correction. Comparisons were "
    "paired by seed and patient. The methods that were not significantly worse than the best were "
    "identified by Gupta's subset selection (Technometrics, 1965), with Hsu's bound on the gap to "
    "the best (Annals of Statistics, 1984) and the rank confidence intervals of Mogstad et al. "
    "(Review of Economic Studies, 2024)."
)
_SUITE_TEXT = (
    "Means across datasets are unweighted, and are reported only for methods that were evaluated "
    "on every dataset. Their intervals treat the datasets as fixed, and the patients and seeds as "
    "random."
)


@dataclass(frozen=True)
class TextSpan:
    """A text span of the methods paragraph, followed by citations of `references`."""

    text: str
    references: Sequence[Reference] = ()
    uncited_dataset: str = ""
    """The name of the dataset that `text` introduces, if its description cites no work."""


def build_methods_paragraph(
    primary_groups: Sequence[ComparisonGroup],
    external_groups: Sequence[ComparisonGroup],
    *,
    is_suite: bool,
) -> list[TextSpan]:
    """Return the text spans of a methods paragraph on `primary_groups` and `external_groups`.

    Args:
        primary_groups: The results on the test set of each training dataset. Must not be empty.
        external_groups: The results of the same trained models on other datasets.
        is_suite: Whether to explain how scores are averaged across datasets.
    """
    sentences_by_group = {group: _describe_group(group) for group in primary_groups}
    common_sentences = [
        sentence
        for sentence in sentences_by_group[primary_groups[0]]
        if all(sentence in sentences for sentences in sentences_by_group.values())
    ]
    spans = []
    for group, sentences in sentences_by_group.items():
        specific_sentences = [text for text in sentences if text not in common_sentences]
        spans += _describe_dataset("We used the dataset", group, specific_sentences)
    if len(primary_groups) > 1:
        spans.append(TextSpan("The following applies to every dataset. "))
    spans += _build_sentence_spans([_DUPLICATES_TEXT, *common_sentences])
    for group in external_groups:
        sample_phrase = format_count(len(group.ground_truth.groups), "test sample")
        patient_phrase = format_count(group.ground_truth.patient_count, "patient")
        sentences = [f"It has {sample_phrase} from {patient_phrase}.", *group.split.notes]
        spans += _describe_dataset("The same models were also tested on", group, sentences)
    spans += _describe_methods(primary_groups)
    metric_names = dict.fromkeys(
        format_metric(group.metric, group.ground_truth) for group in primary_groups
    )
    sentences = [f"Methods were ranked by {join_names(list(metric_names))}.", _STATISTICS_TEXT]
    if is_suite:
        sentences.append(_SUITE_TEXT)
    sentences.append(_describe_versions(primary_groups))
    return spans + _build_sentence_spans(sentences)


def collect_references(spans: Iterable[TextSpan]) -> list[Reference]:
    """Return the distinct references of `spans` in order of first citation."""
    return list(dict.fromkeys(reference for span in spans for reference in span.references))


def format_citation_reminder(spans: Iterable[TextSpan]) -> str:
    """Return a sentence that lists the datasets in `spans` without a reference, or "" if none."""
    names = dict.fromkeys(
        collapse_whitespace(span.uncited_dataset) for span in spans if span.uncited_dataset
    )
    return f"Add a citation for each of these datasets: {', '.join(names)}." if names else ""


def render_latex_paragraph(spans: Sequence[TextSpan]) -> str:
    """Return `spans` as LaTeX with `\\cite` commands."""
    # Long component names leave few break points in a narrow column, so spacing must stretch.
    return "{\\sloppy\n" + "".join(map(_render_latex_span, spans)) + "\\par}\n"


def render_text_paragraph(spans: Sequence[TextSpan]) -> str:
    """Return `spans` as plain text with numbered citations, followed by the reference list."""
    numbers = {reference: number for number, reference in enumerate(collect_references(spans), 1)}
    paragraph = ""
    for span in spans:
        paragraph += span.text
        if span.references:
            paragraph += f" [{', '.join(str(numbers[reference]) for reference in span.references)}]"
    bibliography = "\n".join(
        f"[{number}] {reference.text}" for reference, number in numbers.items()
    )
    sections = [collapse_whitespace(paragraph), bibliography, format_citation_reminder(spans)]
    return "\n\n".join(filter(None, sections)) + "\n"


def _render_latex_span(span: TextSpan) -> str:
    # `escape_breakable` strips leading and trailing whitespace, which separates the spans.
    latex = " " if span.text.startswith(" ") else ""
    latex += escape_breakable(_OPENING_QUOTE.sub("\u2018", span.text))
    if span.references:
        latex += rf"~\cite{{{','.join(reference.key for reference in span.references)}}}"
    return f"{latex}\n" if span.text.endswith(" ") else latex


def _build_sentence_spans(texts: Iterable[str]) -> list[TextSpan]:
    """Return a span that ends in a period and a space for each non-blank item of `texts`."""
    return [
        TextSpan(f"{collapse_whitespace(text).removesuffix('.')}. ")
        for text in texts
        if text.strip()
    ]


def _describe_dataset(
    opening: str, group: ComparisonGroup, sentences: Sequence[str]
) -> list[TextSpan]:
    split = group.split
    references = find_inline_citations(split.source)
    return [
        TextSpan(f"{opening} {split.name}", references, "" if references else split.name),
        TextSpan(". "),
        *_build_sentence_spans([split.source, *sentences]),
    ]


def _describe_group(group: ComparisonGroup) -> list[str]:
    """Return the distinct sentences on the data, protocol, episodes and caveats of `group`."""
    sentences = [note for fold in group.evaluation_set.folds for note in fold.notes]
    sentences += describe_protocol(group)
    sentences += _describe_episodes(group)
    sentences += list_caveats(group)
    return list(dict.fromkeys(sentences))


def _describe_episodes(group: ComparisonGroup) -> Iterator[str]:
    evaluations = list_few_shot_evaluations(group)
    if not evaluations:
        return
    shot_counts = sort_shots(evaluation.shots for evaluation in evaluations)
    seed_range = _format_range([len(evaluation.seeds) for evaluation in evaluations])
    yield (
        f"Methods were trained with {join_names([format_shots(shots) for shots in shot_counts])}, "
        f"using {seed_range} {'seed' if seed_range == '1' else 'seeds'}; for a given shot count "
        "and seed, all methods received the same images."
    )
    label_ranges = [
        _format_range(
            [evaluation.mean_label_count for evaluation in evaluations if evaluation.shots == shots]
        )
        for shots in shot_counts
    ]
    ending = ", respectively." if len(shot_counts) > 1 else "."
    yield (
        "Including validation and prompt selection, an episode used "
        f"{join_names(label_ranges)} labeled images{ending}"
    )


def _format_range(counts: Sequence[float]) -> str:
    """Return the range of `counts` as "MIN to MAX", or one number if both format identically."""
    minimum = format_mean_count(min(counts))
    maximum = format_mean_count(max(counts))
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def _describe_methods(groups: Sequence[ComparisonGroup]) -> Iterator[TextSpan]:
    all_methods = [results for group in groups for results in group.methods]
    native_methods = [results for results in all_methods if "imported" not in results.method.inputs]
    native_names = {results.name for results in native_methods}
    yield TextSpan(f"We evaluated {format_count(len(native_names), 'method')}. ")
    yield from _describe_components(native_methods)
    layer_adapters = {
        results.method.adapter.label
        for results in native_methods
        if "layers" in results.method.input_keys
    }
    if layer_adapters:
        yield TextSpan(
            "Features from the backbone's intermediate layers were used by "
            f"{join_names(sorted(layer_adapters))}. "
        )
    semi_supervised_adapters = {
        results.method.adapter.label
        for results in native_methods
        if "unlabelled" in results.method.inputs
    }
    if semi_supervised_adapters:
        yield TextSpan(
            "Unlabeled images from the training set were also used by "
            f"{join_names(sorted(semi_supervised_adapters))}. "
        )
    if imported_names := {results.name for results in all_methods} - native_names:
        yield TextSpan(
            f"The predictions of {join_names(sorted(imported_names))} were computed outside "
            "vlbench and imported, so the training protocol above does not apply to them. "
        )
    baseline_columns = {
        column for group in groups if group.baseline for column in group.baseline.method.baseline
    }
    if baseline_columns:
        yield TextSpan(
            f"A metadata-only baseline was trained on {join_names(sorted(baseline_columns))}. "
        )


def _describe_components(methods: Sequence[MethodResults]) -> Iterator[TextSpan]:
    """Yield one sentence per component kind in `methods`, with a citation for each component."""
    for kind_index, kind in enumerate(METHOD_COMPONENT_KINDS):
        components = (results.method.components[kind_index] for results in methods)
        citations = {component.label: component.citation for component in components if component}
        if not citations:
            continue
        yield TextSpan(f"The {kind} was " if len(citations) == 1 else f"The {kind}s were ")
        for index, label in enumerate(sorted(citations)):
            if index > 0:
                yield TextSpan(" and " if index == len(citations) - 1 else ", ")
            yield TextSpan(label, parse_citations(citations[label]))
        yield TextSpan(". ")


def _describe_versions(groups: Sequence[ComparisonGroup]) -> str:
    protocol_versions = join_names(sorted({str(group.protocol.version) for group in groups}))
    text = f"Results were computed with version {protocol_versions} of the vlbench protocol"
    if library_versions := list_library_versions(groups):
        text += f", using {join_names(library_versions)}"
    return f"{text}."
