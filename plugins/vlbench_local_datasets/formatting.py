"""Formatting of lists for error messages and dataset notes."""

from collections.abc import Iterable


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` of `items` with commas, and append the number of omitted items."""
    texts = list(map(str, items))
    omitted_suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + omitted_suffix


def format_quoted_list(names: Iterable[str]) -> str:
    """Return up to 30 of `names`, quoted and separated by commas."""
    return format_list((f"'{name}'" for name in names), 30)
