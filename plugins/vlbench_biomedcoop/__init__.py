"""The eleven datasets of the BiomedCoOp benchmark, with the authors' split files."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from vlbench import Spec, hookimpl

CITATION = (
    "Koleilat et al., BiomedCoOp: Learning to Prompt for Biomedical Vision-Language Models, "
    "CVPR 2025"
)
SUBSET_METADATA = tomllib.loads(Path(__file__).with_name("sets.toml").read_text(encoding="utf-8"))
_BENCHMARK_PATHS = tuple(sorted(Path(__file__).with_name("benchmarks").glob("*.toml")))


@hookimpl
def vlbench_datasets() -> Iterator[Spec]:
    for subset, metadata in SUBSET_METADATA.items():
        yield Spec(
            f"biomedcoop-{subset.lower().replace('_', '-')}",
            "vlbench_biomedcoop.dataset:BiomedCoOpDataset",
            summary=metadata["summary"],
            params={"subset": subset},
            license=f"See {metadata['source']}",
            citation=CITATION,
            caveat="Tested with files in the authors' layout, not with the published download.",
            benchmarks=_BENCHMARK_PATHS,
        )
