"""Parse free-text citations into BibTeX entries. Fields contain only what the text states."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from vlbench.report.document import collapse_whitespace
from vlbench.report.formats.latex_text import escape_latex
from vlbench.utils.hashing import hash_values

_SURNAME_PATTERN = r"[^\W\d_a-z][\w'-]+"
_AUTHORS_PATTERN = (
    rf"(?:{_SURNAME_PATTERN} et al\."
    rf"|{_SURNAME_PATTERN}(?:, {_SURNAME_PATTERN})* and {_SURNAME_PATTERN})"
)
_YEAR_PATTERN = r"(?:19|20)\d\d"
_CITATION = re.compile(rf"({_AUTHORS_PATTERN}), (.*?)(?:(, | )({_YEAR_PATTERN}))?\.?")
_INLINE_CITATION = re.compile(rf"(?<![\w'-]){_AUTHORS_PATTERN}, [^;()]*?\b{_YEAR_PATTERN}\b")
_ARXIV_ID = re.compile(r"(?:, )?arXiv: ?(\d{4}\.\d{4,5}(?:v\d+)?)", re.IGNORECASE)
_LOCATOR_SUFFIX = re.compile(r", (?:Algorithm|Equation|Figure|Section|Table) \d+$")
_LONG_WORD_BREAK_POINT = re.compile(r"(?<=[/=,])(?=\w)|(?<=\w{16})(?=\w{4})")
_MIN_TITLE_WORD_COUNT = 4


@dataclass(frozen=True)
class Reference:
    """One cited work, as free text."""

    text: str

    @property
    def key(self) -> str:
        """The BibTeX key. It depends only on `text`, so it is the same in every leaderboard."""
        ascii_text = unicodedata.normalize("NFKD", self.text).encode("ascii", "ignore").decode()
        word_match = re.search("[a-z]+", ascii_text.lower())
        first_word = word_match[0] if word_match else ""
        return f"{first_word}{self.fields.get('year', '')}-{hash_values(self.text)[:6]}"

    @property
    def fields(self) -> dict[str, str]:
        """The BibTeX fields of "Authors, Title, Venue Year, arXiv:ID". Other text is a note."""
        arxiv_fields = {}
        if arxiv_match := _ARXIV_ID.search(self.text):
            arxiv_id = arxiv_match[1]
            arxiv_fields = {
                "eprint": arxiv_id,
                "archivePrefix": "arXiv",
                "note": f"arXiv:{arxiv_id}",
            }
        citation_match = _CITATION.fullmatch(_ARXIV_ID.sub("", self.text))
        if not citation_match:
            return arxiv_fields | {"note": self.text}
        authors, title, year_separator, year = citation_match.groups("")
        # A single phrase before ", 2020" is a title if it is long, and a venue otherwise.
        is_long_phrase = ", " not in title and len(title.split()) >= _MIN_TITLE_WORD_COUNT
        venue = ""
        if year_separator == " " or (year and not is_long_phrase):
            title, _, venue = title.rpartition(", ")
        fields = {
            "author": authors.replace(" et al.", " and others").replace(", ", " and "),
            "title": title,
            "howpublished": venue,
            "year": year,
        }
        return {name: value for name, value in fields.items() if value} | arxiv_fields


def parse_citations(citation: str) -> list[Reference]:
    """Split a component's `citation` at semicolons, dropping locators such as ", Table 2"."""
    texts = (_LOCATOR_SUFFIX.sub("", collapse_whitespace(text)) for text in citation.split(";"))
    return [Reference(text) for text in texts if text]


def find_inline_citations(description: str) -> list[Reference]:
    """Return the works that a dataset's `description` cites as "Authors, ... Year"."""
    return [Reference(text) for text in _INLINE_CITATION.findall(collapse_whitespace(description))]


def render_bibtex(references: Iterable[Reference], comment: str = "") -> str:
    """Return a BibTeX database of `references`, preceded by the one-line `comment`."""
    # BibTeX starts an entry at any "@", even after a "%".
    comment_lines = [f"% {comment.replace('@', '(at)')}\n"] if comment else []
    return "\n".join([*comment_lines, *map(_render_entry, references)])


def _render_entry(reference: Reference) -> str:
    fields = {name: _escape_field(text) for name, text in reference.fields.items()}
    if "title" in fields:
        fields["title"] = f"{{{fields['title']}}}"  # Braces preserve capitalization.
    if "author" not in fields:
        fields["key"] = reference.key  # BibTeX styles sort by this field if there is no author.
    body = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@misc{{{reference.key},\n{body}}}\n"


def _escape_field(text: str) -> str:
    segments = _LONG_WORD_BREAK_POINT.split(collapse_whitespace(text))
    escaped = r"\allowbreak{}".join(map(escape_latex, segments))
    # BibTeX requires balanced braces, even after a backslash.
    return escaped.replace(r"\{", r"\textbraceleft{}").replace(r"\}", r"\textbraceright{}")
