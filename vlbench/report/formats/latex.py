"""Render all tables of a document as a standalone LaTeX article."""

from vlbench.report.document import GENERATED_FILE_MARKER, Document
from vlbench.report.formats.latex_tables import FloatStyle, render_table_floats
from vlbench.report.formats.latex_text import escape_breakable

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{booktabs,float,iftex}
% \unicode{code}{character} prints the code point of a character that the font lacks.
\ifPDFTeX
  \usepackage[T1]{fontenc}
  \usepackage{lmodern}
  \newcommand{\unicode}[2]{[U+#1]\allowbreak}
\else
  \newcommand{\unicode}[2]{\iffontchar\font"#1 #2\else[U+#1]\fi}
\fi
\begin{document}"""

# With no body text, floating tables would overflow LaTeX's float queue, so they are fixed with H.
_FLOAT_STYLE = FloatStyle("table", "H", width=60.0, min_width=60.0, max_line_count=66)


def render_latex(document: Document) -> str:
    """Return the source of an A4 article that contains every table of `document`."""
    lines = [
        f"% {GENERATED_FILE_MARKER}",
        _PREAMBLE,
        rf"\section*{{\raggedright {escape_breakable(document.title)}}}",
        *(render_table_floats(table, [_FLOAT_STYLE]) for table in document.tables if table.rows),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
