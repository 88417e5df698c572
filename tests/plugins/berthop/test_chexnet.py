import re

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models, transforms

from vlbench import ModelError
from vlbench.testing import assert_conforms
from vlbench_berthop.chexnet import CheXNet


def test_legacy_checkpoint_matches_torchvision_ten_crop_features(tmp_path):
    torch.manual_seed(0)
    model = models.densenet121(num_classes=14).eval()
    legacy_state_dict = {
        "module.densenet121." + re.sub(r"(layer\d+\.(norm|conv))", r"\1.", key): tensor
        for key, tensor in model.state_dict().items()
        if "num_batches" not in key
    }
    checkpoint_path = tmp_path / "model.pth.tar"
    torch.save({"epoch": 3, "state_dict": legacy_state_dict}, checkpoint_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 75), dtype=np.uint8))
    backbone = CheXNet(checkpoint_path)
    features = backbone.encode_images([backbone.prepare(image)], tokens=True)

    crops = transforms.TenCrop(224)(transforms.Resize(256)(image.convert("RGB")))
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    model.classifier = torch.nn.Identity()
    with torch.no_grad():
        expected = model(torch.stack([normalize(transforms.ToTensor()(crops[i])) for i in (4, 6)]))
    assert features["tokens"].shape == (1, 10, 1024)
    np.testing.assert_allclose(features["tokens"][0, [4, 6]], expected, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(features["pooled"], features["tokens"].mean(axis=1), atol=1e-5)


def test_fingerprint_rejects_missing_checkpoint():
    with pytest.raises(ModelError, match=r"chexnet\.pth\.tar.*chexnet:weights=FILE"):
        CheXNet().fingerprint()


def test_build_rejects_incomplete_checkpoint(tmp_path):
    checkpoint_path = tmp_path / "incomplete.pt"
    torch.save({"features.conv0.weight": torch.zeros(64, 3, 7, 7)}, checkpoint_path)
    with pytest.raises(ModelError, match="norm0"):
        CheXNet(checkpoint_path).build()


def test_chexnet_passes_conformance_checks(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "densenet121", lambda: models.DenseNet(2, (1, 1), 4))
    torch.save(models.densenet121().state_dict(), tmp_path / "small.pt")
    assert_conforms(f"chexnet:weights={tmp_path / 'small.pt'}")
