import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

SAMPLE = Path(__file__).parents[2] / "samples" / "segmentation.py"


def train(device, data, folder):
    """In float64, since in float32 rounding soon leads any two runs apart."""
    sample = runpy.run_path(str(SAMPLE))
    data = data[0].to(device, torch.float64), data[1].to(device)
    torch.set_default_dtype(torch.float64)
    try:
        model, losses = sample["train"](data, 12, 0)
        iou = sample["mean_iou"](model, data)
        if dist.get_rank() == 0:
            plain, expected = sample["train_plain"](data, 12, 0)
            assert_close(losses, expected, rtol=1e-8, atol=0)
            assert_close(model.state_dict(), plain.state_dict(), rtol=1e-7, atol=1e-9)
            assert_close(iou, sample["plain_mean_iou"](sample["predict"](plain, data[0]), data[1]))
            assert losses[-1] < losses[0] / 2
            torch.save(model.state_dict(), folder / "weights.pt")
    finally:
        torch.set_default_dtype(torch.float32)
    return iou


@pytest.mark.slow
def test_two_ranks_train_as_plain_torch_does_and_export(ranks_on_device, device, tmp_path, capsys):
    sample = runpy.run_path(str(SAMPLE))
    data = tuple(part[:32].clone() for part in sample["load_data"]()[0])
    iou, _ = ranks_on_device(2).run(train, device, data, tmp_path)

    model = sample["make_model"]().eval()
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    sample["deploy"](model, data, tmp_path)
    (printed,) = re.findall(r"held-out mIoU ([\d.]+)%", capsys.readouterr().out)
    assert float(printed) == pytest.approx(100 * iou, abs=0.05)
