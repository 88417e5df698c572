"""The `vlbench errors` command."""

from typing import Annotated

from typer import Argument, Option

import vlbench
from vlbench.cli import options


def export_misclassifications(
    results_directory: options.ResultsDirectoryArgument,
    method: Annotated[
        str | None,
        Argument(
            help="Method, named as for `vlbench compare`. Default: all methods in the table, and "
            "the best method in the gallery."
        ),
    ] = None,
    shots: Annotated[
        str | None,
        Option(metavar="COUNT", help="Shot count to export. Default: all shot counts."),
    ] = None,
    data: options.DataOption = None,
    plugins: options.PluginsOption = None,
) -> None:
    """Export test predictions and a gallery of misclassifications."""
    misclassifications = vlbench.find_errors(
        results_directory, method, shots=shots, data=data, plugins=plugins or ()
    )
    print(misclassifications)
