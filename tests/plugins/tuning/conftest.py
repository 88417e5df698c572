import pytest
import torch

from tests import fakes
from tests.plugins.tuning import tiny_models
from tests.plugins.tuning.episode_capture import capture_episodes

PROMPT_PREFIXES = ("", "a", "the", "image of", "a photo of", "the image")
PROMPT_POOLS = {
    class_name: [f"{prefix} {class_name}" for prefix in PROMPT_PREFIXES]
    for class_name in fakes.CLASSES
}


@pytest.fixture(scope="session")
def model_cache():
    """The saved models, by name."""
    return {}


@pytest.fixture(scope="session")
def episode_cache():
    """The captured episodes, by backbone."""
    return {}


@pytest.fixture
def model(request, model_cache, tmp_path_factory, monkeypatch):
    """The `DualEncoder` that the indirect parameter names, by default `clip`."""
    model_name = getattr(request, "param", "clip")
    if model_name == "biomedclip":
        tiny_models.patch_timm_model_size(monkeypatch)
    if model_name not in model_cache:
        save_model = tiny_models.MODEL_FACTORIES[model_name]
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model_cache[model_name] = save_model(tmp_path_factory.mktemp(model_name))
    return model_cache[model_name]


@pytest.fixture
def episodes(model, episode_cache, tmp_path_factory):
    """Two episodes of nine images with two views each, and every input of a tuning method."""
    if model.backbone not in episode_cache:
        directory = tmp_path_factory.mktemp("episodes")
        episode_cache[model.backbone] = capture_episodes(
            view_count=2,
            dataset=fakes.write_scans(directory / "scans", images_per_class=12),
            backbones=model.backbone,
            prompts=PROMPT_POOLS,
            shots=3,
            seeds=2,
            threads=1,
            out=directory / "out",
        )
    return episode_cache[model.backbone]
