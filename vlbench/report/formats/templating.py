"""The Jinja environment of the HTML templates. All substituted values are escaped."""

from functools import cache

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from vlbench.report.document import GENERATED_FILE_MARKER, collapse_whitespace
from vlbench.report.text_formatting import round_deterministically


def render_template(template_name: str, **variables: object) -> str:
    """Render `template_name` with `variables`. Floats are coordinates, and get one decimal."""
    template = _create_environment().get_template(template_name)
    return template.render(generated_file_marker=GENERATED_FILE_MARKER, **variables)


@cache
def _create_environment() -> Environment:
    return Environment(
        loader=PackageLoader("vlbench.report.formats"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_format_value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _format_value(value: object) -> object:
    if isinstance(value, float):
        return f"{round_deterministically(value, 1):g}"
    # Macros return `Markup`, a subclass of `str`, which must keep its type to stay unescaped.
    return collapse_whitespace(value) if type(value) is str else value
