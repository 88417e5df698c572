"""The `vlbench inspect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option
lazy from rich.console import Console

import vlbench
from vlbench.cli import options
from vlbench.cli.options import COMPONENT_METAVAR, DATASET_HELP


def inspect_dataset(
    dataset: Annotated[str, Argument(metavar="DATASET", help=DATASET_HELP)],
    data: options.DataOption = None,
    backbone: Annotated[
        str | None,
        Option(
            metavar=COMPONENT_METAVAR,
            help="Backbone whose preprocessing is applied to the images of the contact sheet.",
        ),
    ] = None,
    sheet_path: Annotated[
        Path | None,
        Option(
            "--sheet",
            metavar="FILE.png",
            help="Output path of the contact sheet. Default: a file in the cache directory.",
        ),
    ] = None,
    test_fraction: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Test set fraction, for a dataset without a predefined split. Default: 0.5.",
        ),
    ] = None,
    show_all: Annotated[bool, Option("--all", help="Do not truncate long lists.")] = False,
    plugins: options.PluginsOption = None,
    threads: options.ThreadsOption = None,
    trust_remote_code: options.TrustRemoteCodeOption = False,
) -> None:
    """Summarize a dataset, and detect duplicate and invalid images.

    Also saves a contact sheet of sample images. Exits with status 2 if `vlbench run` would reject
    the images or the split.
    """
    inspection = vlbench.inspect(
        dataset,
        data=data,
        backbone=backbone,
        sheet=sheet_path,
        test_fraction=test_fraction,
        plugins=plugins or (),
        threads=threads,
        trust_remote_code=trust_remote_code,
    )
    Console().print(inspection.render(None) if show_all else inspection, soft_wrap=True)
    if not inspection.usable:
        raise Exit(2)
