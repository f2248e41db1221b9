import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trainops

SAMPLE = Path(__file__).parents[2] / "samples" / "detector.py"


def train(device, path):
    model = runpy.run_path(str(SAMPLE))["train"](80, torch.device(device))
    assert list(trainops.fused_layers(model).values()) == ["relu"] * 4
    assert device == "cpu" or model.forward.stats.replays > 70
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), path)


@pytest.mark.slow
def test_two_ranks_train_a_detector_whose_file_finds_the_boxes(ranks_on_device, device, tmp_path):
    ranks_on_device(2).run(train, device, tmp_path / "weights.pt")
    sample = runpy.run_path(str(SAMPLE))
    (model := sample["make_model"]()).load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert sample["deploy"](model, tmp_path) > 0.8
