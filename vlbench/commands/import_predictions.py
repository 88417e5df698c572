"""`vlbench.import_predictions`: ranking of external predictions on a run's leaderboard."""

from collections.abc import Iterable
from pathlib import Path

from vlbench.analysis.aggregation.loader import load_leaderboard, read_suite_manifest
from vlbench.analysis.aggregation.lookup import get_primary_group
from vlbench.commands.arguments import AnyPath
from vlbench.commands.leaderboard import Leaderboard, leaderboard
from vlbench.io.tables.external_predictions import PATH_COLUMN_NAMES
from vlbench.io.tables.table import read_table
from vlbench.planning.imported_predictions import align_predictions
from vlbench.planning.stored_splits import load_evaluation_splits
from vlbench.registry.discovery import Registry
from vlbench.report.document import collapse_whitespace
from vlbench.report.file_writer import check_leaderboard_writable
from vlbench.runner.output.imported_results import store_imported_predictions, validate_method_name
from vlbench.runner.output.run_directory import create_output_lock
from vlbench.splits.protocol import Shots
from vlbench.utils.cache_paths import check_cache_writable
from vlbench.utils.progress import show_progress


def import_predictions(
    folder: AnyPath,
    file: AnyPath,
    *,
    name: str,
    shots: Shots | None = None,
    replace: bool = False,
    data: AnyPath | None = None,
    plugins: Iterable[AnyPath] = (),
    progress: bool = True,
) -> Leaderboard:
    """Add an external model's predictions to a run, and update its leaderboard.

    This is the Python equivalent of `vlbench import`.

    Args:
        folder: The output directory of a run, or one dataset's subdirectory of a suite.
        file: A table with a `path` column and one column of probabilities for each class, which
            covers every test image. It may also have the columns `seed`, `shots` and `test_set`.
        name: The name of the method on the leaderboard.
        shots: The shot count at which the method is ranked. By default, it is taken from the
            table's `shots` column, or else is the largest shot count of the run.
        replace: Whether to move different predictions with the same `name` to `local/replaced`.
        data: The path of the dataset, if it has moved since the run.
        plugins: The paths of any single-file plugins that the dataset requires.
        progress: Whether to show progress bars.

    Returns:
        The updated leaderboard.

    Raises:
        ConfigError: If `name` is invalid or reserved, or the run has no results at `shots`.
        DatasetError: If the table is invalid or lacks a test image.
        ResultsError: If `folder` has no results, or they no longer match the dataset.
        OutputError: If different predictions have the same `name`, and `replace` is False.

    >>> predictions = pandas.read_csv("pilot/local/split.csv")[["path"]]
    >>> predictions[["bacterial_pneumonia", "normal", "viral_pneumonia"]] = 1 / 3
    >>> predictions.to_csv("uniform.csv", index=False)
    >>> leaderboard = vlbench.import_predictions("pilot", "uniform.csv", name="chance")
    >>> [row["auc"] for row in leaderboard.rows if row["adapter"] == "chance"]
    [0.5]
    """
    check_cache_writable()
    directory = Path(folder).expanduser()
    data_root = None if data is None else Path(data)
    method_name = collapse_whitespace(name)
    registry = Registry(map(Path, plugins))
    leaderboard_data = load_leaderboard(directory)
    primary_group = get_primary_group(leaderboard_data, directory)
    validate_method_name(registry, primary_group, method_name)
    check_leaderboard_writable(directory)

    table = read_table(Path(file).expanduser(), expect=PATH_COLUMN_NAMES)
    with show_progress(progress):
        splits = load_evaluation_splits(registry, directory, leaderboard_data, data_root)
    comparison_groups = leaderboard_data.grouped_results.comparison_groups
    predictions = align_predictions(table, comparison_groups, splits, shots)
    with create_output_lock(directory):
        store_imported_predictions(
            directory, primary_group, method_name, predictions, replace=replace
        )
        updated_leaderboard = leaderboard(directory)
    _update_parent_suite(directory.resolve())
    return updated_leaderboard


def _update_parent_suite(dataset_directory: Path) -> None:
    """Regenerate the leaderboard of the suite that contains `dataset_directory`, if any."""
    suite_directory = dataset_directory.parent
    suite_manifest = read_suite_manifest(suite_directory)
    if suite_manifest and dataset_directory.name in suite_manifest.datasets:
        with create_output_lock(suite_directory):
            leaderboard(suite_directory)
