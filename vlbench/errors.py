"""The exception types, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
lazy import difflib
lazy import traceback


class VlbenchError(Exception):
    """Base class of errors that the user can fix. The message gives the cause, then the remedy.

    The command line prints the message without a traceback and exits with status 2.
    """


class ConfigError(VlbenchError):
    """An option, parameter, component name or benchmark file is invalid."""


class DatasetError(VlbenchError):
    """An input image, table or prompt file is missing, invalid or ambiguous."""


class SplitError(VlbenchError):
    """A dataset cannot be split as requested, or its predefined split leaks."""


class ModelError(VlbenchError):
    """A model's weights, tokenizer or device cannot be loaded or used."""


class PluginError(VlbenchError):
    """A plugin cannot be loaded, or violates the component contract."""


class DownloadError(VlbenchError):
    """A file cannot be downloaded, verified or extracted."""


class OutputError(VlbenchError):
    """A path is not writable, or writing it would overwrite a user's file."""


class ResultsError(VlbenchError):
    """Stored results or a saved classifier are missing, corrupt or incompatible."""


def format_error(error: Exception) -> str:
    """Format `error` as a message, with its type and source line unless it is a `VlbenchError`."""
    if isinstance(error, VlbenchError) or error.__traceback__ is None:
        return str(error)
    if isinstance(error, SyntaxError):  # Its message has the location, and its traceback does not.
        return f"{type(error).__name__}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists all `valid_names`."""
    sorted_names = sorted(valid_names)
    if not sorted_names:
        return "None are available."
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in sorted_names}
    if matches := difflib.get_close_matches(name.casefold(), names_by_casefold, n=1):
        return f"Did you mean '{names_by_casefold[matches[0]]}'?"
    return f"Choose from: {', '.join(sorted_names)}."


def format_bullet_list(items: Sequence[str], limit: int = 50) -> str:
    """Format `items` as indented lines of an error message, truncated after `limit` items."""
    lines = list(items[:limit])
    if len(items) > limit:
        lines.append(f"and {len(items) - limit} more")
    return "".join(f"\n  {line}" for line in lines)
