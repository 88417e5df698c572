"""The `vlbench predict` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vlbench
from vlbench.cli import options
from vlbench.cli.options import COMPONENT_METAVAR, drop_unset_arguments
lazy from vlbench.classifiers.prediction_summary import format_prediction_summary
lazy from vlbench.utils.progress import show_progress


def predict_labels(
    classifier: Annotated[Path, Argument(help="Output directory of `vlbench fit`.")],
    images: Annotated[
        list[str], Argument(help="Image files, directories, manifest files or dataset names.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Output CSV file. Default: standard output.")
    ] = None,
    prevalence: Annotated[
        str | None,
        Option(
            metavar="equal|CLASS=FRACTION,...",
            help="Class prevalence in the target population. Default: that of the training set.",
        ),
    ] = None,
    data: options.DataOption = None,
    backbone: Annotated[
        str | None,
        Option(
            metavar=COMPONENT_METAVAR,
            help="The classifier's backbone, if its weights have moved. Default: as saved.",
        ),
    ] = None,
    skip_bad: options.SkipBadOption = None,
    plugins: options.PluginsOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    trust_remote_code: options.TrustRemoteCodeOption = False,
) -> None:
    """Classify images with a saved classifier.

    Writes the class probabilities, prediction set and out-of-distribution flag of each image as
    CSV. Ends with the class counts, the out-of-distribution fraction and, for labeled inputs, the
    sensitivity and specificity.
    """
    arguments = drop_unset_arguments(locals())
    with show_progress():  # The summary is printed here, so that it follows the CSV.
        predictions = vlbench.predict(**arguments, progress=False)
    if out is None:
        print(predictions.to_csv(), end="", flush=True)
    print(format_prediction_summary(predictions), file=sys.stderr)
