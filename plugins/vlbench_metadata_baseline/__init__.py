"""A baseline that predicts from the dataset's metadata columns, without images."""

from collections.abc import Iterator

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_adapters() -> Iterator[Spec]:
    """Yield the spec of the metadata baseline."""
    yield Spec(
        "columns",
        "vlbench_metadata_baseline.naive_bayes:MetadataNaiveBayes",
        summary="Naive Bayes on metadata such as view and site, without images",
        needs=("attributes",),
        uses=("validation",),
        provides=("multi-label", "baseline"),
    )
