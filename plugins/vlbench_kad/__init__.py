"""KAD: knowledge-enhanced auto diagnosis for chest X-rays."""

from collections.abc import Iterator

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_backbones() -> Iterator[Spec]:
    yield Spec(
        "kad",
        "vlbench_kad.backbone:Kad",
        summary="KAD for chest X-rays: ResNet-50, a knowledge encoder and a disease query network",
        provides=("pooled", "tokens", "text"),
        trained_on=("MIMIC-CXR", "ImageNet"),
        license="MIT",
        citation="Zhang, Wu, Zhang, Xie and Wang, KAD, Nature Communications 14, 2023",
        caveat="Matches the authors' code on random weights. The released weights are untested.",
    )
