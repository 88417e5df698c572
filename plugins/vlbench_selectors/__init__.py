"""Training-free prompt selectors, which are controls for selectors that train a model."""

from collections.abc import Iterator

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_selectors() -> Iterator[Spec]:
    """Yield the specs of the `diverse` and `nearest` prompt selectors."""
    yield Spec(
        "diverse",
        "vlbench_selectors.geometric:DiversePrompts",
        summary="k diverse prompts per class, by farthest-point sampling",
        needs=("text",),
        provides=("multi-label",),
        control="random",
    )
    yield Spec(
        "nearest",
        "vlbench_selectors.geometric:NearestPrompts",
        summary="The k prompts per class that are most similar to its training images",
        needs=("pooled", "text"),
        provides=("multi-label",),
        control="random",
    )
