"""The `vlbench import` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy from rich.console import Console

import vlbench
from vlbench.cli import options


def import_predictions(
    results_directory: options.ResultsDirectoryArgument,
    predictions_path: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="Table with a path column and one probability column per class.",
        ),
    ],
    method_name: Annotated[
        str, Option("--name", metavar="NAME", help="Name of the method on the leaderboard.")
    ],
    shots: Annotated[
        str | None,
        Option(metavar="COUNT", help="Shot count to rank the method at. Default: the largest."),
    ] = None,
    replace: Annotated[
        bool,
        Option("--replace", help="Move a previous import with this name to local/replaced."),
    ] = False,
    data: options.DataOption = None,
    plugins: options.PluginsOption = None,
) -> None:
    """Add an external model's predictions to a leaderboard."""
    leaderboard = vlbench.import_predictions(
        results_directory,
        predictions_path,
        name=method_name,
        shots=shots,
        replace=replace,
        data=data,
        plugins=plugins or (),
    )
    Console().print(leaderboard)
