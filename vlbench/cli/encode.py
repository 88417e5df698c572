"""The `vlbench encode` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import vlbench
from vlbench.cli import options
from vlbench.cli.options import COMPONENT_METAVAR, DATASET_HELP, drop_unset_arguments


def encode_dataset(
    dataset: Annotated[str, Option(metavar="PATH|NAME", help=DATASET_HELP)],
    out: Annotated[Path, Option(metavar="FILE", help="Output npz file.")],
    backbone: Annotated[
        str | None, Option(metavar=COMPONENT_METAVAR, help="Pretrained encoder. Default: siglip.")
    ] = None,
    data: options.DataOption = None,
    skip_bad: options.SkipBadOption = None,
    precision: options.PrecisionOption = None,
    plugins: options.PluginsOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    trust_remote_code: options.TrustRemoteCodeOption = False,
) -> None:
    """Extract a dataset's image features to an npz file.

    The file contains the arrays `paths` and `features`.
    """
    arguments = drop_unset_arguments(locals())
    sample_count, feature_dim = vlbench.encode(**arguments).features.shape
    print(f"Wrote {sample_count} x {feature_dim} features to {out}")
