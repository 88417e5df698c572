"""MedCLIP, with a Swin-Tiny or ResNet-50 image encoder."""

from collections.abc import Iterator

from vlbench import Spec, hookimpl


@hookimpl
def vlbench_backbones() -> Iterator[Spec]:
    for name, variant, image_encoder in (
        ("medclip", "vit", "Swin-Tiny"),
        ("medclip-resnet", "resnet", "ResNet-50"),
    ):
        yield Spec(
            name,
            "vlbench_medclip.backbone:MedClip",
            summary=f"MedCLIP for chest X-rays: {image_encoder} and Bio_ClinicalBERT",
            provides=("pooled", "text"),
            params={"variant": variant},
            trained_on=("CheXpert", "MIMIC-CXR", "ImageNet"),
            license="BSD, by the authors' package metadata",
            citation="Wang, Wu, Agarwal and Sun, MedCLIP, EMNLP 2022",
            caveat="Matches the authors' code on random weights. The released weights are "
            "untested.",
        )
