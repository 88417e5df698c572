"""The Indiana University chest X-ray collection, with the split and labels used by BERTHop."""

from collections.abc import Iterator
from pathlib import Path

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_datasets() -> Iterator[Spec]:
    yield Spec(
        "openi",
        "vlbench_openi.dataset:OpenI",
        summary="3,684 chest X-rays with radiology reports and 14 findings, on BERTHop's split",
        license="CC BY-NC-ND 4.0",
        citation="Demner-Fushman et al., Preparing a collection of radiology examinations for "
        "distribution and retrieval, JAMIA 23(2), 2016",
        benchmarks=tuple(sorted(Path(__file__).with_name("benchmarks").glob("*.toml"))),
    )
