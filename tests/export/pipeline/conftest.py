import pytest
import torch

from tests.export.pipeline.support import OUTPUTS, Detector, segmenter, write_pictures
from trainops_export import ImageFolder, export


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def whole(photos, tmp_path_factory):
    """`whole(model, **options)`: the path and the report of a file that takes pictures."""

    def make(model, batch=1, **options):
        path, data = (
            tmp_path_factory.mktemp("whole") / "m.onnx",
            ImageFolder(photos, None, 0.5, 0.25),
        )
        options = {"data": data, "preprocess": True, "fit": "letterbox"} | options
        return path, export(model, torch.zeros(batch, 3, 32, 32), path, **options)

    return make


@pytest.fixture(scope="session")
def detector(whole):
    return whole(Detector(), outputs=OUTPUTS, nms={"score": 0.6, "iou": 0.3, "max_detections": 40})


@pytest.fixture(scope="session")
def masker(whole):
    return whole(segmenter(), mask=True)
