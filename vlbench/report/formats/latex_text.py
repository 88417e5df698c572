"""Escape plain text for LaTeX, and estimate its typeset width in em."""

import re
from collections.abc import Iterator
from functools import cache

from vlbench.report.document import collapse_whitespace

_ESCAPE_SEQUENCES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Braced, because at the start of a table row these would be parsed as an argument of \\.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
_SUPPORTED_CHARACTER = re.compile(
    "(?![«»ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų])[ -\u017e\u2013\u2014\u2018\u2019\u201c\u201d…≤≥]"
)
"""The characters that pdfLaTeX can typeset in every font encoding."""
_BREAK_POINT = re.compile(r"(?<=[ /=,:_-])(?=[^ ])")


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` verbatim.

    Characters that pdfLaTeX cannot typeset become `\\unicode{CODE}{CHARACTER}`, a macro that the
    enclosing file must define.
    """
    # Consecutive hyphens would form a dash ligature.
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, text)))


def escape_breakable(text: str, line_width: float = 12.0) -> str:
    """Return escaped `text` with enough break points to fit lines of `line_width` em."""
    *segments, last_segment = map(escape_latex, split_segments(text, line_width))
    breakable_segments = (
        segment if segment.endswith(" ") else rf"{segment}\allowbreak{{}}" for segment in segments
    )
    return "".join(breakable_segments) + last_segment


def estimate_width(text: str) -> float:
    """Return an upper estimate of the width of `text` in em."""
    return sum(map(_estimate_character_width, text))


def count_lines(text: str, line_width: float) -> int:
    """Estimate the number of lines that `text` occupies at `line_width` em."""
    line_count = 1
    current_width = 0.0
    for segment in split_segments(text, line_width):
        if current_width + estimate_width(segment.rstrip()) > line_width:
            line_count += 1
            current_width = 0
        current_width += estimate_width(segment)
    return line_count


def split_segments(text: str, max_width: float) -> Iterator[str]:
    """Split `text` after spaces and separators, and inside words wider than `max_width` em."""
    for word in _BREAK_POINT.split(collapse_whitespace(text)):
        if estimate_width(word.rstrip()) <= max_width:
            yield word
            continue
        segment = ""
        for character in word:
            if segment and estimate_width((segment + character).rstrip()) > max_width:
                yield segment
                segment = ""
            segment += character
        yield segment


@cache
def _escape_character(character: str) -> str:
    if _SUPPORTED_CHARACTER.match(character):
        return _ESCAPE_SEQUENCES.get(character, character)
    return rf"\unicode{{{ord(character):04X}}}{{{character}}}"


@cache
def _estimate_character_width(character: str) -> float:
    if not _SUPPORTED_CHARACTER.match(character):
        return 4.8  # Printed as a code point, such as [U+80BA].
    if character in " .,:;()[]'-ijlt":
        return 0.36
    if character in "mwMW@%—…" or not character.isascii():
        return 1.05
    return 0.54 if character.islower() or character.isdecimal() else 0.8
