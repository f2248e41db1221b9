import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trainops
from tests import manual
from tests.export.models import assert_computes
from tests.samples.commands import run_trainops

SAMPLE = Path(__file__).parents[2] / "samples" / "arcface.py"


def resume(checkpoint, device):
    return runpy.run_path(str(SAMPLE))["train"](checkpoint, 4, torch.device(device))


@pytest.mark.slow
def test_the_arcface_sample_learns_and_resumes_on_more_ranks(ranks_on_device, device, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", SAMPLE, tmp_path]
    first = subprocess.run([*command, "--epochs=3"], capture_output=True, text=True)
    assert first.returncode == 0, first.stderr
    reached = float(re.findall(r"accuracy ([\d.]+)%", first.stdout)[2]) / 100
    (resumed,), *_ = ranks_on_device(3).run(resume, tmp_path, device)
    assert reached > 0.9 and resumed > reached - 0.02

    shipping = manual.examples("docs/faces.md")[-1].replace("samples/arcface.py", str(SAMPLE))
    path = tmp_path / "embedding.onnx"
    run_trainops(shipping.replace("checkpoint", str(tmp_path)).replace(path.name, str(path)))
    backbone = runpy.run_path(str(SAMPLE))["make_backbone"]()
    trainops.load_checkpoint(tmp_path, backbone, part="backbone")
    assert_computes(path, backbone, torch.randn(3, 2, 64))
