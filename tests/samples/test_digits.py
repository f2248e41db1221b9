import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainops_export import load_model, verify

SAMPLE = Path(__file__).parents[2] / "samples" / "digits.py"


@pytest.mark.slow
def test_two_ranks_train_export_and_agree(device, tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    result = subprocess.run(
        [sys.executable, *launch.split(), SAMPLE, "--output", tmp_path],
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    assert f"2 ranks ({device})" in result.stdout
    accuracies = [float(found) for found in re.findall(r"accuracy, .*: ([\d.]+)%", result.stdout)]
    assert len(accuracies) == 2 and min(accuracies) >= 97
    assert "Same prediction: 360 of 360" in result.stdout

    model = load_model(f"{SAMPLE}:make_model")
    model.load_state_dict(torch.load(tmp_path / "digits.pt"))  # into plain nn.BatchNorm2d
    assert verify(model, tmp_path / "digits.onnx").passed
