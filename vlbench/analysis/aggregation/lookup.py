"""Lookup of the method and shot count that a user names in a loaded leaderboard."""

from collections.abc import Iterable
from pathlib import Path

from vlbench.analysis.aggregation.loader import LeaderboardData
from vlbench.analysis.aggregation.method_results import ComparisonGroup, MethodResults, list_shots
from vlbench.errors import ConfigError, ResultsError, format_bullet_list, suggest_closest_name
from vlbench.splits.protocol import Shots


def get_primary_group(leaderboard: LeaderboardData, directory: Path) -> ComparisonGroup:
    """Return the results on the primary test set of the `leaderboard` loaded from `directory`.

    Raises:
        ResultsError: If there are no results, or they have several comparison keys.
    """
    group_count = len(leaderboard.primary_groups)
    if group_count != 1:
        raise ResultsError(
            f"{directory} contains results of {group_count} settings (combinations of dataset, "
            "split and protocol), expected 1. Run the methods with the same dataset and protocol "
            "into one output directory."
        )
    return leaderboard.primary_groups[0]


def find_external_group(
    leaderboard: LeaderboardData, primary_group: ComparisonGroup, test_set_name: str
) -> ComparisonGroup:
    """Return the results on the external test set or held-out site named `test_set_name`.

    Raises:
        ConfigError: If the models of `primary_group` were not scored on such a test set.
    """
    groups = {group.name: group for group in leaderboard.get_external_groups(primary_group)}
    if test_set_name not in groups:
        remedy = f"Pass one of: {', '.join(groups)}." if groups else "Add it with `run --test-on`."
        raise ConfigError(
            f"--test-on '{test_set_name}' is not an external test set or held-out site of "
            f"{primary_group.split.name}. {remedy}"
        )
    return groups[test_set_name]


def find_shots(methods: Iterable[MethodResults], requested_shots: Shots) -> Shots:
    """Return the shot count of `methods` that equals `requested_shots`, ignoring case and spaces.

    Raises:
        ConfigError: If none of `methods` has results at `requested_shots`.
    """
    shots_by_text = {str(shots): shots for shots in list_shots(methods)}
    normalized_text = str(requested_shots).replace(" ", "").lower()
    if normalized_text not in shots_by_text:
        raise ConfigError(
            f"No results exist at shots={requested_shots}. Set --shots to one of: "
            f"{', '.join(shots_by_text)}."
        )
    return shots_by_text[normalized_text]


def find_method(group: ComparisonGroup, method_name: str) -> MethodResults:
    """Return the method of `group` that `method_name` identifies.

    Args:
        group: The results to search.
        method_name: A name on the leaderboard, or consecutive slash-separated segments of one,
            such as "adapter/selector". Parameters may be omitted. The strictest match is used.

    Raises:
        ConfigError: If `method_name` matches no method, or several.
    """
    query = _normalize_method_name(method_name)
    methods = group.methods
    matches = (
        [results for results in methods if results.name == method_name]
        or [results for results in methods if _normalize_method_name(results.name) == query]
        or [results for results in methods if query in _normalize_method_name(results.name)]
        or [results for results in methods if _has_matching_components(results, query)]
    )
    if not matches:
        raise ConfigError(
            f"Unknown method '{method_name}' on {group.split.name}. "
            f"{suggest_closest_name(method_name, (results.name for results in methods))}"
        )
    if len(matches) > 1:
        raise ConfigError(
            f"Expected one method for the name '{method_name}', but it matches several methods:"
            f"{format_bullet_list([results.name for results in matches])}\n"
            "Pass one of these names, in quotes."
        )
    return matches[0]


def _normalize_method_name(method_name: str) -> str:
    """Return `method_name` case-folded and delimited by slashes: "/a/b/" for "A / B"."""
    segments = [segment.strip() for segment in method_name.casefold().split("/")]
    return f"/{'/'.join(segments)}/"


def _has_matching_components(method_results: MethodResults, query: str) -> bool:
    """Return whether `query` occurs in the label or component names of `method_results`."""
    method = method_results.method
    component_names = "/".join(component.name for component in method.components if component)
    return any(query in _normalize_method_name(name) for name in (method.label, component_names))
