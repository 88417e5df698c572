"""NIH ChestX-ray14, with its official label table and split lists."""

from collections.abc import Iterator
from pathlib import Path

from vlbench import Spec, hookimpl

CITATION = "Wang et al., ChestX-ray8, CVPR 2017"
LICENSE = "Unrestricted, with credit to the NIH Clinical Center"
DOWNLOAD_URL = "https://nihcc.app.box.com/v/ChestXray-NIHCC"


@hookimpl
def vlbench_datasets() -> Iterator[Spec]:
    yield Spec(
        "chestxray14",
        "vlbench_nih.dataset:ChestXray14",
        summary="112,120 NIH chest X-rays with 14 findings, multi-label; requires a local copy",
        license=LICENSE,
        citation=CITATION,
        caveat="Tested with NIH's complete label table, a sample of its images and synthetic "
        "split lists.",
        benchmarks=(Path(__file__).with_name("chestxray14.toml"),),
    )
