"""The `berthop` adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from vlbench import Adapter, Episode, Location, ModelError, Predictor, Spec, model_folder, seeded

from .training_config import TrainingConfig
lazy from .predictor import TransformerPredictor
lazy from .pretrained import load_pretrained
lazy from .training import train_predictor

BLUEBERT_HUB_ID = "bionlp/bluebert_pubmed_mimic_uncased_L-12_H-768_A-12"
_VOCABULARY_FILE_NAMES = ("tokenizer.json", "vocab.txt")


@dataclass(frozen=True)
class BertHop(TrainingConfig, Adapter):
    """A single-stream BERT over report and image tokens, with a classification head on [CLS].

    inputs: Input modalities: `both`, `report` or `image`. `report` requires no backbone.
    init: Hub ID or directory of the pretrained BERT or VisualBERT.
    tokenizer: Hub ID or directory of the tokenizer, if `init` has no vocabulary.
    max_tokens: Length at which reports are truncated, including [CLS] and [SEP].
    optimizer: `adamw` warms up for 10% of the steps, then decays linearly to zero. `sgd` uses
        momentum 0.9 and a constant learning rate.
    epochs: Number of epochs. Each draws as many samples as the training set contains.
    min_steps: Minimum number of optimizer steps, reached by adding epochs. Added epochs enable
        modality dropout, so that a sample has both modalities `epochs` times on average.
    batch_size: Number of samples per optimizer step.
    lr: Learning rate of the pretrained weights.
    new_lr: Learning rate of the head and the visual embedding.
    layers: Number of final BERT layers to train. `all` also trains the embeddings.
    balance: Strength of class-balanced sampling. 0 draws each sample once per epoch, and 1 draws
        all classes about equally often.
    keep: Probability of retaining a sentence of a training report. Sentences that are evidence for
        a label are always retained. It increases to 1 over the last 20% of the steps.
    """

    inputs: Literal["both", "report", "image"] = "both"
    init: Location = BLUEBERT_HUB_ID
    tokenizer: Location = ""

    def describe(self, spec: Spec) -> Spec:
        unused_input_type = {"report": "tokens", "image": "report"}.get(self.inputs)
        required_inputs = tuple(name for name in spec.needs if name != unused_input_type)
        return replace(spec, needs=required_inputs)

    def fingerprint(self) -> str:
        # A hub snapshot directory is named after its commit. The core hashes local directories.
        locations = (self.init, self.tokenizer or self.init)
        return " ".join(
            directory.name
            for location, directory in zip(locations, self.resolve_directories(), strict=True)
            if directory != Path(location).expanduser()
        )

    def resolve_directories(self) -> tuple[Path, Path]:
        """Return the model and tokenizer directories, downloading them if necessary.

        Raises:
            ModelError: If the tokenizer directory contains no vocabulary.
        """
        model_directory = model_folder(self.init)
        tokenizer_directory = model_directory
        if self.tokenizer:
            tokenizer_directory = model_folder(self.tokenizer, weights=())
        if not any((tokenizer_directory / name).is_file() for name in _VOCABULARY_FILE_NAMES):
            raise ModelError(
                f"No tokenizer found in {self.tokenizer or self.init}: expected tokenizer.json or "
                "vocab.txt. Set 'tokenizer' to the tokenizer used in pretraining. The released "
                "VisualBERT models require tokenizer=google-bert/bert-base-uncased."
            )
        return model_directory, tokenizer_directory

    def fit(self, episode: Episode) -> Predictor:
        model_directory, tokenizer_directory = self.resolve_directories()
        visual_width = 0 if self.inputs == "report" else episode.train.tokens.shape[2]
        with seeded(episode, "berthop weights"):
            network, tokenizer = load_pretrained(
                model_directory,
                tokenizer_directory,
                max_tokens=self.max_tokens,
                class_count=len(episode.classes),
                visual_width=visual_width,
            )
        predictor = TransformerPredictor(
            network,
            tokenizer,
            reads_reports=self.inputs != "image",
            multilabel=episode.multilabel,
            runtime=episode.runtime,
        )
        epoch_losses = train_predictor(predictor, episode, self)
        return replace(predictor, settings={"losses": epoch_losses})

    def restore(self, state: Mapping[str, Any]) -> Predictor:
        return TransformerPredictor.from_state(state)
