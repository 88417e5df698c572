"""Tests of checkpoint reading and strict loading."""

import pytest
import torch
from torch import nn

import vlbench
from vlbench import ModelError


def test_read_checkpoint_does_not_execute_pickled_code(tmp_path):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return marker_path.touch, ()

    torch.save({"weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"model\.pt.*safetensors"):
        vlbench.read_checkpoint(tmp_path / "model.pt")
    assert not marker_path.exists()


def test_load_strictly_lists_all_mismatches():
    state = {"weight": torch.zeros(3, 5), "scale": torch.zeros(1)}
    with pytest.raises(ModelError, match=r"model\.pt") as error_info:
        vlbench.load_strictly(nn.Linear(2, 3), state, "model.pt")
    for mismatch in ("missing: bias", "unexpected: scale", "(3, 5)"):
        assert mismatch in str(error_info.value)
