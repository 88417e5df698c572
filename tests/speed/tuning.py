"""Time the tuning methods against reference loops that run both encoders on padded prompts.

Each episode has 8 classes of 224-pixel noise images and the default schedule. Long schedules are
extrapolated from their first steps. The reference loops receive preprocessed pixels in memory.
CLIP has random weights.
"""

from dataclasses import replace

import numpy as np
import open_clip
import torch
import transformers
from PIL import Image

from tests.plugins.tuning import tiny_models
from tests.plugins.tuning.episode_capture import capture_episodes
from tests.plugins.tuning.reference_implementations import ReferenceTrainer
from tests.speed.common import create_temporary_workspace, time_call, time_command
from vlbench_tuning.partial_finetuning import PartialFineTuning
from vlbench_tuning.prompt_learning import CoOp

CLASS_NAMES = (
    "basophil",
    "eosinophil",
    "erythroblast",
    "immature granulocyte",
    "lymphocyte",
    "monocyte",
    "neutrophil",
    "platelet",
)
SIGLIP_HUB_ID = "google/siglip-base-patch16-224"
BASELINE_NAME = "Reference loop"
BATCH_SIZE = 32


def write_dataset(directory, shots):
    """Write `shots` training images and one test image per class, and return the manifest path."""
    rng = np.random.default_rng(0)
    manifest_lines = ["path,label,split"]
    for class_name in CLASS_NAMES:
        for split_name in ["test"] + ["train"] * shots:
            file_name = f"{len(manifest_lines)}.jpg"
            noise_image = Image.fromarray(rng.integers(0, 255, (14, 14, 3), np.uint8))
            noise_image.resize((224, 224)).save(directory / file_name)
            manifest_lines.append(f"{file_name},{class_name},{split_name}")
    manifest_path = directory / "manifest.csv"
    manifest_path.write_text("\n".join(manifest_lines))
    return manifest_path


def load_siglip(_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP_HUB_ID)

    def tokenize_texts(texts):
        return tokenizer(texts, padding="max_length", return_tensors="pt")["input_ids"]

    module = transformers.AutoModel.from_pretrained(SIGLIP_HUB_ID)
    return tiny_models.wrap_siglip("siglip", module, tokenize_texts)


def create_random_clip(directory):
    directory.mkdir()
    return tiny_models.save_open_clip(directory, open_clip.get_model_config("ViT-B-16-quickgelu"))


def create_reference_trainer(model, labels):
    return ReferenceTrainer(model, CLASS_NAMES, torch.randn(BATCH_SIZE, 3, 224, 224), labels)


def measure_reference_coop_step(trainer):
    seconds, _ = time_call(
        trainer.train_prompts, "coop", [np.arange(BATCH_SIZE)] * 2, epoch_count=2
    )
    return seconds / 2


def measure():
    for model_name, create_model, timed_epoch_count in (
        ("SigLIP", load_siglip, 10),
        ("CLIP ViT-B/16 (random weights)", create_random_clip, 100),
    ):
        with create_temporary_workspace() as directory:
            model = create_model(directory / "model")
            encoding_seconds, (episode,) = time_call(
                capture_episodes,
                view_count=CoOp.views,
                dataset=write_dataset(directory, shots=4),
                backbones=model.backbone,
                prompts={name: [name] for name in CLASS_NAMES},
                shots=4,
                seeds=1,
                out=directory / "out",
            )
            trainer = create_reference_trainer(model, episode.train.labels)
            trainer.train_prompts("coop", [np.arange(2)], epoch_count=1)  # Warmup.
            baseline_seconds = CoOp.epochs * measure_reference_coop_step(trainer)
            fit_seconds, _ = time_call(CoOp(epochs=timed_epoch_count).fit, episode)
            fit_seconds *= CoOp.epochs / timed_epoch_count
            workload = f"`coop` on {model_name}, 4 shots"
            yield f"{workload}, cached features", BASELINE_NAME, fit_seconds, baseline_seconds
            total_seconds = encoding_seconds + fit_seconds
            yield f"{workload}, empty cache", BASELINE_NAME, total_seconds, baseline_seconds
            if create_model is create_random_clip:
                episodes = [replace(episode, seed=seed) for seed in range(4)]
                batched_seconds, _ = time_call(list, CoOp(epochs=10).fit_many(episodes))
                yield (
                    f"{workload}, 4 episodes in one batch",
                    BASELINE_NAME,
                    batched_seconds * CoOp.epochs / 10,
                    4 * baseline_seconds,
                )
            yield measure_partial_fine_tuning(model_name, model, episode)


def measure_partial_fine_tuning(model_name, model, episode, timed_step_count=24):
    trainer = create_reference_trainer(model, episode.train.labels)
    batches = [np.arange(4)] * 6
    prompt_pools = episode.prompts.texts
    trainer.train_last_block(batches[:1], prompt_pools, batches[:1])  # Warmup.
    setup_seconds, _ = time_call(trainer.train_last_block, [], prompt_pools, [])
    reference_seconds, _ = time_call(trainer.train_last_block, batches, prompt_pools, batches)
    reference_step_seconds = (reference_seconds - setup_seconds) / len(batches)

    train_set = episode.train
    unaugmented_set = replace(
        train_set,
        images=train_set.images[:32],
        pooled=train_set.pooled[:32],
        targets=train_set.targets[:32],
    )
    episode = replace(episode, train=unaugmented_set, views=0)
    caching_seconds, _ = time_call(PartialFineTuning(steps=0).fit, episode)
    short_run_seconds, _ = time_call(PartialFineTuning(steps=2).fit, episode)
    long_run_seconds, _ = time_call(PartialFineTuning(steps=2 + timed_step_count).fit, episode)
    step_seconds = (long_run_seconds - short_run_seconds) / timed_step_count
    return (
        f"`partial-fine-tuning` on {model_name}, empty cache",
        BASELINE_NAME,
        caching_seconds + PartialFineTuning.steps * step_seconds,
        PartialFineTuning.steps * reference_step_seconds,
    )


def measure_large():
    """Time the `run` command on 128 images with augmented views, for all 400 steps."""
    with create_temporary_workspace() as directory:
        model = create_random_clip(directory / "model")
        manifest_path = write_dataset(directory, shots=16)
        arguments = ["--dataset", manifest_path, "--backbone", model.backbone, "--adapter", "coop"]
        arguments += ["--shots", 16, "--val-shots", 0, "--seeds", 1, "--out", directory / "out"]
        command_seconds, _ = time_command("run", *arguments)
        trainer = create_reference_trainer(model, np.arange(BATCH_SIZE) % len(CLASS_NAMES))
        yield (
            "`coop` on CLIP ViT-B/16 (random weights), 16 shots, empty cache, command",
            BASELINE_NAME,
            command_seconds,
            400 * measure_reference_coop_step(trainer),
        )
