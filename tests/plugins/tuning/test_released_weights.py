import numpy as np
import torch
import transformers
from PIL import Image

from tests.plugins.tuning.episode_capture import capture_episodes
from vlbench import Inputs, model_folder
from vlbench_tuning.prompt_learning import CoOp

SIGLIP_HUB_ID = "google/siglip-base-patch16-224"
CLASS_NAMES = ("edema", "no_finding")


def test_untrained_coop_matches_siglip_zero_shot_logits(tmp_path):
    """SigLIP has no start token, and splits the four words of the context into six tokens."""
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)) for _ in range(4)]
    manifest_lines = ["path,label,split"]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
        split_name = "train" if index < 2 else "test"
        manifest_lines.append(f"{index}.png,{CLASS_NAMES[index % 2]},{split_name}")
    (tmp_path / "manifest.csv").write_text("\n".join(manifest_lines))
    (episode,) = capture_episodes(
        view_count=0,
        dataset=tmp_path / "manifest.csv",
        backbones=f"hf:model={SIGLIP_HUB_ID}",
        prompts={"edema": ["a"], "no_finding": ["b"]},
        shots=1,
        seeds=1,
        precision="float32",
        out=tmp_path / "out",
    )
    predictor = CoOp(epochs=0).fit(episode)
    assert predictor.context.shape == (6, 768)

    model_directory = model_folder(SIGLIP_HUB_ID)
    model_inputs = transformers.AutoProcessor.from_pretrained(model_directory)(
        text=["a photo of a edema.", "a photo of a no finding."],
        images=images[:2],
        padding="max_length",
        return_tensors="pt",
    )
    reference_model = transformers.AutoModel.from_pretrained(model_directory)
    with torch.no_grad():
        outputs = reference_model(**model_inputs)
    inputs = Inputs(pooled=outputs.vision_model_output.pooler_output.numpy())
    logits = predictor.decision_function(inputs) + reference_model.logit_bias.item()
    np.testing.assert_allclose(logits, outputs.logits_per_image, atol=1e-4)
