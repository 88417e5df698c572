"""Prompt selection by SHAP values."""

from collections.abc import Iterator

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_selectors() -> Iterator[Spec]:
    """Yield the spec of the SHAP prompt selector."""
    yield Spec(
        "shap",
        "vlbench_shap.selector:ShapSelector",
        summary="The k prompts per class with the largest SHAP values in a trained linear head",
        provides=("multi-label",),
        control="random",
        citation="Wu and Zhou, Cross-modal Adaptation of Medical Vision-Language Model for "
        "Few-shot Classification, Algorithm 2; Lundberg and Lee, NeurIPS 2017",
    )
