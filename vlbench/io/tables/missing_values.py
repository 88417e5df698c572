"""The spellings of a missing value that every table reader shares."""

from collections.abc import Collection

_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})


def is_missing(cell: str, extra_values: Collection[str] = ()) -> bool:
    """Return whether a cell holds the missing-value marker of pandas, R, Excel or SQL.

    Args:
        cell: The text of the cell. Case and surrounding whitespace are ignored.
        extra_values: Lowercase words that also mean missing in this column. For example, "none"
            is a missing attribute, but a valid class name.

    Returns:
        True if the cell is empty or holds one of these markers.
    """
    value = cell.strip().casefold()
    return value in _MISSING_VALUES or value in extra_values
