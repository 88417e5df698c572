"""The `vlbench leaderboard` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option
lazy from rich.console import Console

import vlbench


def build_leaderboards(
    directories: Annotated[
        list[Path],
        Argument(
            metavar="DIR...",
            help="Output directory of `vlbench run`, or a directory that contains several.",
        ),
    ],
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Write no files, and exit with status 1 if a page is outdated or the results "
            "are inconsistent.",
        ),
    ] = False,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="md|html|csv|json|latex|paper",
            help="Additional output format; paper writes tables, figures and a methods section "
            "for a manuscript. Repeatable. Default: md and the formats written before.",
        ),
    ] = None,
) -> None:
    """Build leaderboards from stored predictions, or check them."""
    format_names = [
        name.strip().lower() for format_list in formats or () for name in format_list.split(",")
    ]
    has_failures = False
    for directory in directories:
        try:
            leaderboard = vlbench.leaderboard(directory, check=check, formats=format_names)
        except vlbench.CheckFailed as error:
            print(error, file=sys.stderr)
            has_failures = True
            continue
        if check:
            print(f"{directory} is up to date.")
        else:
            Console().print(leaderboard)
    if has_failures:
        raise Exit(1)
