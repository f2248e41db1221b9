"""Ultralytics' own trainer, with a small network of its layers and drawn pictures."""

import contextlib
import copy
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import trainops
from tests.trainops.replay.stand_in import replaying_on_the_cpu

pytestmark = pytest.mark.slow
NETWORK = {
    "nc": 2,
    "backbone": [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 8, 16)],
    "head": [[-1, 1, "C2f", [16, True]], [[3], 1, "Detect", ["nc"]]],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("yolo"), np.random.default_rng(0)
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(folder), YOLO_AUTOINSTALL="0")
    for name in "images", "labels":
        (folder / name).mkdir()
    for index in range(12):
        pixels, (x, y) = rng.integers(0, 90, (64, 64, 3), np.uint8), rng.integers(4, 30, 2)
        pixels[y : y + 30, x : x + 30, index % 2] = 255
        Image.fromarray(pixels).save(folder / f"images/{index}.png")
        box = (x + 15) / 64, (y + 15) / 64, 30 / 64, 30 / 64
        (folder / f"labels/{index}.txt").write_text(" ".join(map(str, (index % 2, *box))))
    data = {"path": str(folder), "train": "images", "val": "images", "names": ["a", "b"]}
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
    (folder / "network.yaml").write_text(yaml.safe_dump(NETWORK))
    yield folder
    torch.set_num_threads(1)


def train(model, folder, name, device, stop=False, **options):
    """The live weights after the last epoch, and the report then."""
    seen = {}

    def look(trainer):
        seen.update(state=copy.deepcopy(trainer.model.state_dict()))
        seen.update(report=trainops.fusion_report(trainer.model))

    def interrupt(_):
        raise KeyboardInterrupt

    model.add_callback("on_train_epoch_end", look)
    stop and model.add_callback("on_model_save", interrupt)
    settings = {"data": folder / "data.yaml", "imgsz": 64, "batch": 2, "nbs": 2, "epochs": 2}
    settings |= {"optimizer": "SGD", "freeze": 1, "workers": 0, "plots": False, "amp": False}
    with replaying_on_the_cpu(), contextlib.suppress(KeyboardInterrupt):
        model.train(project=folder, name=f"{name}-{device}", device=device, **settings | options)
    return seen["state"], seen["report"], folder / f"{name}-{device}/weights/last.pt"


def test_it_trains_as_ultralytics_does_and_resumes(folder, device):
    from ultralytics import YOLO

    from trainops.trainers.ultralytics import attach

    def start():
        torch.manual_seed(0)
        return YOLO(folder / "network.yaml", "detect")

    plain, _, theirs = train(start(), folder, "plain", device, stop=True)
    state, report, ours = train(attach(start()), folder, "ours", device, stop=True)
    torch.testing.assert_close(state, plain, rtol=1e-3, atol=1e-4)
    assert state["model.0.bn.num_batches_tracked"] < state["model.1.bn.num_batches_tracked"]
    assert report.layers["model.1.bn"].fused == "silu"
    assert report.replays[""][0].endswith("replayed"), report
    with zipfile.ZipFile(ours) as file:
        assert b"trainops" not in file.read(file.namelist()[0])
    averages = [torch.load(f, weights_only=False)["ema"].state_dict() for f in (ours, theirs)]
    torch.testing.assert_close(*averages, rtol=2e-3, atol=1e-3)

    plain, *_ = train(YOLO(theirs), folder, "plain", device, resume=True)
    state, report, _ = train(model := attach(YOLO(ours)), folder, "ours", device, resume=True)
    torch.testing.assert_close(state, plain, rtol=1e-2, atol=1e-3)
    assert report.replays[""][0].endswith("replayed")
    # Its ranks get the callbacks in a pickle.
    prepare = pickle.loads(pickle.dumps(model.callbacks["on_pretrain_routine_end"]))
    assert any("trainops" in getattr(each, "func", each).__module__ for each in prepare)


@pytest.mark.gpu
def test_the_ranks_that_it_launches_share_their_statistics(folder):
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer

    from trainops.trainers.ultralytics import attach

    class TwoRanksOnOneGpu(DetectionTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.world_size, self.ddp = 2, "LOCAL_RANK" not in os.environ

        def _setup_ddp(self):
            os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
            self.args.device = "0,0"
            super()._setup_ddp()

    def look(trainer):
        seen = trainer.model.state_dict(), str(trainops.fusion_report(trainer.model))
        torch.save(seen, folder / f"rank{os.environ['RANK']}.pt")

    model = attach(YOLO(folder / "network.yaml", "detect"))
    model.add_callback("on_train_epoch_end", look)
    settings = {"data": folder / "data.yaml", "imgsz": 64, "batch": 4, "epochs": 3, "workers": 0}
    options = {"project": folder, "name": "ranks", "plots": False, "amp": "bf16", "device": 0}
    model.train(trainer=TwoRanksOnOneGpu, **settings, **options)
    (first, report), (second, _) = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "silu" in report and ": replayed" in report, report
    with zipfile.ZipFile(folder / "ranks/weights/last.pt") as file:
        assert b"trainops" not in file.read(file.namelist()[0])
