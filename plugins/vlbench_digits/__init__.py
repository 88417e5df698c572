"""The digits dataset bundled with scikit-learn, and the demo benchmark that uses it."""

from collections.abc import Iterator
from pathlib import Path

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_datasets() -> Iterator[Spec]:
    yield Spec(
        "digits",
        "vlbench_digits.dataset:Digits",
        summary="1,797 handwritten digits of 8 x 8 pixels; no download",
        license="CC BY 4.0",
        citation="Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI, 1998",
        benchmarks=(Path(__file__).with_name("demo.toml"),),
    )
