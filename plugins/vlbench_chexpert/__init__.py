"""The CheXpert5x200 dataset, MedCLIP's prompts for it, and the cross-modal paper's benchmarks."""

from collections.abc import Iterator
from pathlib import Path

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_datasets() -> Iterator[Spec]:
    yield Spec(
        "chexpert5x200",
        "vlbench_chexpert.dataset:CheXpert5x200",
        summary="200 CheXpert X-rays for each of five findings; requires a local copy of CheXpert",
        license="Stanford's CheXpert research use agreement",
        citation="Irvin et al., CheXpert, AAAI 2019; Huang et al., GLoRIA, ICCV 2021",
        caveat="Tested with CheXpert's label table and substitute images, not CheXpert's images.",
        benchmarks=tuple(sorted(Path(__file__).with_name("benchmarks").glob("*.toml"))),
        prompts={"chexpert": "vlbench_chexpert.prompts:build_prompt_pools"},
    )
