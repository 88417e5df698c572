"""BERTHop (Monajatipoor et al., 2021), its visual encoders and a report-only baseline."""

from collections.abc import Iterator
from dataclasses import replace

from vlbench import Spec, hookimpl

_BERTHOP_CITATION = (
    "Monajatipoor et al., BERTHop: An Effective Vision-and-Language Model for Chest X-ray "
    "Disease Diagnosis, 2021"
)


@hookimpl
def vlbench_backbones() -> Iterator[Spec]:
    yield Spec(
        "pixelhop",
        "vlbench_berthop.pixelhop:PixelHop",
        summary="Unsupervised PixelHop++ features with PCA, fitted on the training images",
        provides=("pooled", "tokens"),
        trained_on=(),
        citation="Chen et al., PixelHop++: A Small Successive-Subspace-Learning-Based (SSL-based) "
        "Model for Image Classification, ICIP 2020",
    )
    yield Spec(
        "chexnet",
        "vlbench_berthop.chexnet:CheXNet",
        summary="DenseNet-121 with ten-crop inference, from a user-supplied checkpoint",
        provides=("pooled", "tokens"),
        trained_on=("NIH ChestX-ray14",),
        citation="Rajpurkar et al., CheXNet: Radiologist-Level Pneumonia Detection on Chest "
        "X-Rays with Deep Learning, 2017",
        caveat="The authors released no weights. Tested with random weights only.",
    )


@hookimpl
def vlbench_adapters() -> Iterator[Spec]:
    berthop_spec = Spec(
        "berthop",
        "vlbench_berthop.adapter:BertHop",
        version="2",
        summary="Single-stream BERT over report and image tokens, with a short AdamW schedule",
        needs=("tokens", "report"),
        provides=("multi-label",),
        citation=_BERTHOP_CITATION,
        caveat="Evaluated with bert-base-uncased weights, not with BlueBERT. The published "
        "image-and-report score on OpenI has not been reproduced.",
    )
    yield berthop_spec
    yield replace(
        berthop_spec,
        name="berthop-paper",
        summary="BERTHop with the paper's hyperparameters: SGD for 240 epochs",
        params={
            "optimizer": "sgd",
            "epochs": 240,
            "min_steps": 0,
            "batch_size": 18,
            "lr": 1e-5,
            "new_lr": 1e-5,
            "layers": "all",
            "balance": 0.0,
            "keep": 1.0,
        },
    )
    yield Spec(
        "tfidf",
        "vlbench_berthop.tfidf:TfIdf",
        summary="Report-only baseline: logistic regression on TF-IDF features",
        needs=("report",),
        provides=("multi-label",),
    )
