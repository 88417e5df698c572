"""Alignment of an external table of probabilities with the stored splits of a leaderboard."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from vlbench.analysis.aggregation.lookup import find_shots
from vlbench.analysis.aggregation.method_results import ComparisonGroup, list_shots, sort_shots
from vlbench.components.arrays import Floats, convert_probabilities_to_log_odds
from vlbench.errors import ConfigError, DatasetError, format_bullet_list, suggest_closest_name
from vlbench.io.tables.external_predictions import (
    PATH_COLUMN_NAMES,
    SampleNameResolver,
    find_class_columns,
    read_probabilities,
)
from vlbench.io.tables.table import Table
from vlbench.planning.evaluation_splits import EvaluationSplit
from vlbench.report.text_formatting import format_count, format_shots_phrase
from vlbench.splits.episodes import EpisodeKey
from vlbench.splits.protocol import Shots
from vlbench.utils.progress import logger

_MAX_LISTED_IMAGES = 20


@dataclass(frozen=True, eq=False)
class ImportedPredictions:
    """The imported predictions on one evaluation split."""

    episode_keys: Sequence[EpisodeKey]
    log_odds: Floats
    """Predictions of shape (episodes, samples, classes)."""


def align_predictions(
    table: Table,
    groups: Sequence[ComparisonGroup],
    splits: Mapping[str, EvaluationSplit],
    shots: Shots | None,
) -> dict[str, ImportedPredictions]:
    """Match the rows of `table` to test sets, episodes and samples.

    Args:
        table: Paths and class probabilities, with optional `seed`, `shots` and `test_set` columns.
        groups: The leaderboard's results on each test set, starting with the primary one.
        splits: The evaluation splits of `groups`, by key.
        shots: The only shot count to import. If None, every value of the column `shots` is
            imported, and a table without that column gets the leaderboard's largest shot count.

    Returns:
        The predictions by split key. External test sets that `table` omits are absent.

    Raises:
        DatasetError: If `table` is invalid, ambiguous, or lacks a test image.
        ConfigError: If the leaderboard has no results at `shots`.
    """
    predictions = {}
    for group, row_indices in _group_rows_by_test_set(table, groups).items():
        rows_by_episode = _group_rows_by_episode(table, row_indices, groups[0], shots)
        for split_key, log_odds in _read_log_odds(table, rows_by_episode, group, splits).items():
            predictions[split_key] = ImportedPredictions(list(rows_by_episode), log_odds)
    return predictions


def _format_location(table: Table, row_index: int) -> str:
    return f"{table.path}, line {table.lines[row_index]}"


def _get_optional_column(table: Table, column_name: str) -> list[str] | None:
    column = table.find(column_name)
    return table[column] if column else None


def _group_rows_by_test_set(
    table: Table, groups: Sequence[ComparisonGroup]
) -> dict[ComparisonGroup, list[int]]:
    """Group the row indices of `table` by its `test_set` column.

    Paths cannot identify the test set, because datasets may overlap.
    """
    primary_group, *external_groups = groups
    groups_by_name = {primary_group.split.name: primary_group}
    groups_by_name |= {group.name: group for group in groups}
    test_set_names = _get_optional_column(table, "test_set") or [""] * len(table)
    rows_by_group: dict[ComparisonGroup, list[int]] = {primary_group: []}
    for row_index, test_set_name in enumerate(test_set_names):
        if test_set_name not in groups_by_name:
            raise DatasetError(
                f"{_format_location(table, row_index)}: unknown test set '{test_set_name}'. "
                f"{suggest_closest_name(test_set_name, filter(None, groups_by_name))}"
            )
        rows_by_group.setdefault(groups_by_name[test_set_name], []).append(row_index)
    for group in external_groups:
        if group not in rows_by_group:
            logger.warning(
                f"The predictions are not scored on {group.name}: no row of {table.path} has "
                f"'{group.name}' in the 'test_set' column. Add rows for that test set to score it."
            )
    return rows_by_group


def _group_rows_by_episode(
    table: Table, row_indices: Sequence[int], primary_group: ComparisonGroup, shots: Shots | None
) -> dict[EpisodeKey, list[int]]:
    """Group `row_indices` of `table` by `EpisodeKey`, with seeds renumbered from 0."""
    methods = primary_group.methods

    @cache
    def parse_shots(text: str) -> Shots:
        text = text.strip().removesuffix(".0")
        # Zero-shot predictions need no episode of the run to be paired with.
        return 0 if text == "0" else find_shots(methods, text)

    default_shots = list_shots(methods)[-1] if shots is None else parse_shots(str(shots))
    if not row_indices:
        return {EpisodeKey(default_shots, 0): []}
    shot_cells = _get_optional_column(table, "shots")
    seed_cells = _get_optional_column(table, "seed")

    rows_by_shots: defaultdict[Shots, dict[int, list[int]]] = defaultdict(dict)
    for row_index in row_indices:
        seed_text = seed_cells[row_index].removesuffix(".0") if seed_cells else "0"
        if not seed_text.isdecimal():
            raise DatasetError(
                f"{_format_location(table, row_index)}: seed must be a non-negative integer, got "
                f"'{seed_text}'."
            )
        try:
            row_shots = parse_shots(shot_cells[row_index]) if shot_cells else default_shots
        except ConfigError as error:
            raise DatasetError(f"{_format_location(table, row_index)}: {error}") from None
        rows_by_shots[row_shots].setdefault(int(seed_text), []).append(row_index)
    if shots is not None and default_shots not in rows_by_shots:
        raise DatasetError(
            f"{table.path} has no rows with shots={default_shots}. Set --shots to a value of the "
            f"'shots' column: {', '.join(map(str, sort_shots(rows_by_shots)))}."
        )
    imported_shots = sort_shots(rows_by_shots) if shots is None else [default_shots]
    return {
        EpisodeKey(shot_value, seed_index): rows_by_shots[shot_value][seed]
        for shot_value in imported_shots
        for seed_index, seed in enumerate(sorted(rows_by_shots[shot_value]))
    }


def _read_log_odds(
    table: Table,
    rows_by_episode: Mapping[EpisodeKey, Sequence[int]],
    group: ComparisonGroup,
    splits: Mapping[str, EvaluationSplit],
) -> dict[str, Floats]:
    """Return log-odds of shape (episodes, samples, classes) for each split key of `group`."""
    split_record = group.split
    paths = table[table.require(*PATH_COLUMN_NAMES)]
    class_columns = find_class_columns(table, split_record.classes, split_record.multilabel)
    samples = splits[split_record.key].sample_table.samples
    names_by_split = {
        fold.key: [samples[index].name for index in splits[fold.key].indices]
        for fold in group.evaluation_set.folds
    }
    test_names = {name for sample_names in names_by_split.values() for name in sample_names}
    resolve_path = cache(SampleNameResolver(samples).resolve_path)

    log_odds_by_split: dict[str, list[Floats]] = {split_key: [] for split_key in names_by_split}
    ignored_row_count = 0
    for episode_key, row_indices in rows_by_episode.items():
        test_row_indices = [
            index for index in row_indices if not test_names.isdisjoint(resolve_path(paths[index]))
        ]
        ignored_row_count += len(row_indices) - len(test_row_indices)
        probabilities = read_probabilities(
            table, class_columns, test_row_indices, split_record.multilabel
        )
        positions = _find_sample_positions(table, test_row_indices, probabilities, resolve_path)
        if missing_names := sorted(test_names - positions.keys()):
            episode_text = ""
            if len(rows_by_episode) > 1:
                shots_phrase = format_shots_phrase(episode_key.shots)
                episode_text = f" ({shots_phrase}, seed index {episode_key.seed})"
            raise DatasetError(
                f"{table.path} lacks {len(missing_names):,} of the {len(test_names):,} test images "
                f"of {split_record.name}{episode_text}:"
                f"{format_bullet_list(missing_names, _MAX_LISTED_IMAGES)}\n"
                "Add a row for every test image. The run's local/split.csv lists the test set."
            )
        log_odds = convert_probabilities_to_log_odds(probabilities, split_record.multilabel)
        for split_key, sample_names in names_by_split.items():
            split_log_odds = log_odds[[positions[name] for name in sample_names]]
            log_odds_by_split[split_key].append(split_log_odds.astype(np.float32))
    if ignored_row_count:
        logger.warning(
            f"Ignored {format_count(ignored_row_count, 'row')} whose path is not in the test set "
            f"of {split_record.name}."
        )
    return {split_key: np.array(episodes) for split_key, episodes in log_odds_by_split.items()}


def _find_sample_positions(
    table: Table,
    row_indices: Sequence[int],
    probabilities: Floats,
    resolve_path: Callable[[str], Collection[str]],
) -> dict[str, int]:
    """Map each sample name to the position of its first row in `row_indices`.

    Raises:
        DatasetError: If a path matches several samples, or a sample's rows disagree.
    """
    paths = table[table.require(*PATH_COLUMN_NAMES)]
    positions: dict[str, int] = {}
    for position, row_index in enumerate(row_indices):
        path = paths[row_index]
        sample_name, *other_names = sorted(resolve_path(path))
        if other_names:
            raise DatasetError(
                f"{_format_location(table, row_index)}: '{path}' matches both {sample_name} and "
                f"{other_names[0]}, expected exactly 1 sample. Use the complete paths of the run's "
                "local/split.csv."
            )
        first_position = positions.setdefault(sample_name, position)
        is_duplicate = first_position != position
        if is_duplicate and (probabilities[first_position] != probabilities[position]).any():
            raise DatasetError(
                f"{_format_location(table, row_index)}: '{path}' has different probabilities on "
                f"line {table.lines[row_indices[first_position]]} "
                f"({probabilities[first_position].round(6).tolist()}) and on this line "
                f"({probabilities[position].round(6).tolist()}), expected one prediction per image "
                "and episode. Remove one of the rows, or distinguish them with a 'seed' or "
                "'shots' column."
            )
    return positions
