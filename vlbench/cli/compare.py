"""The `vlbench compare` command."""

from typing import Annotated

from typer import Argument, Option
lazy from rich.console import Console

import vlbench
from vlbench.cli import options


def compare_methods(
    results_directory: options.ResultsDirectoryArgument,
    first_method: Annotated[
        str,
        Argument(
            metavar="A",
            help="First method, as BACKBONE/ADAPTER/SELECTOR or an unambiguous subset of these.",
        ),
    ],
    second_method: Annotated[
        str, Argument(metavar="B", help="Second method. The difference is A minus B.")
    ],
    metric: Annotated[
        str,
        Option(
            "--metric",
            metavar="METRIC",
            show_default=False,
            help="Metric to compare, as named in summary.csv. Default: auc.",
        ),
    ] = "auc",
    shots: Annotated[
        str | None,
        Option(
            metavar="COUNT",
            help="Shot count to compare at. Default: the mean over the common shot counts.",
        ),
    ] = None,
    test_on: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="External test set or held-out site to compare on, as named in summary.csv. "
            "Default: the dataset's own test set.",
        ),
    ] = None,
) -> None:
    """Compare two methods, with a paired 95% confidence interval."""
    comparison = vlbench.compare(
        results_directory, first_method, second_method, metric=metric, shots=shots, test_on=test_on
    )
    Console().print(comparison, soft_wrap=True)  # Without line breaks, the summary can be quoted.
