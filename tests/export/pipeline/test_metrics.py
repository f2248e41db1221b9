"""The task's figures, from labels that are made to give a known one."""

import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from tests.export.models import small_net
from tests.export.pipeline.support import (
    OUTPUTS,
    SIZES,
    Detector,
    detected,
    picture,
    segmented,
    segmenter,
    write_pictures,
)
from trainops_export import ExportError, ImageFolder, export, load_report, verify
from trainops_export.graph._pipeline import Suppression
from trainops_export.load._annotations import true_boxes, true_masks
from trainops_export.load._data_sets import list_data_set

NMS = Suppression(0.25, 0.7, 300, classes=3)
YAML = "path: ../shapes\nval: images/val\nnames:\n  0: disc\n  1: square\n  2: bar\n"


def yolo_set(home, lines=("1 0.5 0.5 0.5 0.25",), description=YAML, encoding="utf-8"):
    write_pictures(home / "shapes/images/val")
    (home / "shapes/labels/val").mkdir(parents=True)
    for index, text in enumerate(lines):
        (home / f"shapes/labels/val/{index}.txt").write_bytes(text.encode(encoding))
    (home / "shapes/data.yaml").write_bytes(description.encode(encoding))
    return home / "shapes/data.yaml"


def coco_set(home, rows=((0, 5, [14, 15, 28, 10]),), **changes):
    write_pictures(home / "val2017")
    content = {
        "images": [
            {"id": f"p{n}", "file_name": f"{n}.png", "height": height, "width": width}
            for n, (height, width) in enumerate(SIZES)
        ],
        "annotations": [{"image_id": f"p{n}", "category_id": c, "bbox": b} for n, c, b in rows],
        "categories": [
            {"id": n, "name": name} for n, name in [(9, "bar"), (2, "disc"), (5, "square")]
        ],
    }
    (home / "annotations").mkdir()
    (path := home / "annotations/instances_val2017.json").write_text(json.dumps(content | changes))
    return path


def first_objects(path, nms=NMS, names=None):
    truth = true_boxes(path, list_data_set(path).files, nms, names or {})
    assert not len(truth(1, SIZES[1]).labels)
    return truth(0, SIZES[0]).boxes.tolist(), truth(0, SIZES[0]).labels.tolist()


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"lines": ["1 0.5 0.5 0.5 0.25\r\n\r\n", ""], "encoding": "utf-8-sig"},
        {"lines": ["1.0\t.5 5e-1  0.5 0.25 \n1 0.5 0.5 0.5 0.25"], "encoding": "utf-16"},
        {"lines": ["1 0.25 0.375 0.75 0.4 0.5 0.625"]},
        {"description": "train: ../x\nval: ../images/val\nnc: 3\nnames: ['a', 'b', 'é']"},
        {"description": "path: C:\\data\\shapes\nval: [images\\val]\nnc: 3", "encoding": "cp1252"},
    ],
    ids=["clean", "Windows", "typed twice", "polygon", "beside", "moved"],
)
def test_yolo_files_as_people_save_them(tmp_path, saved):
    assert first_objects(yolo_set(tmp_path, **saved)) == ([[14, 15, 42, 25]], [1])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"lines": ["1 28 20 28 10"]}, r"Line 1 of .*0\.txt is outside 0 to 1"),
        ({"lines": ["\n1 0,5 0,5 0,5 0,25"]}, "Line 2 .* not numbers"),
        ({"lines": ["1 0.5 0.5 0.5 0.25 0.9"]}, "neither a box nor a polygon"),
        ({"lines": ["3 0.5 0.5 0.5 0.25"]}, "the class 3, which .* lacks"),
        ({"lines": []}, "No picture .* has labels"),
        ({"description": "val: images/test"}, "names images/test, which is none of"),
        ({"description": "val: images/val\n\tnc: 3"}, "not valid YAML.* line 2"),
        ({"description": "lr: 0.1"}, "no YOLO data.yaml"),
        ({"description": "val: images/val\nnc: 2"}, "unclear which is which"),
    ],
)
def test_yolo_files_that_cannot_be_read(tmp_path, saved, message):
    with pytest.raises(ExportError, match=message):
        first_objects(yolo_set(tmp_path, **saved))


def test_cocos_categories_become_the_models_classes(tmp_path):
    path = coco_set(tmp_path)
    assert first_objects(path) == ([[14, 15, 42, 25]], [1])  # by place
    assert first_objects(path, names={0: "Square", 1: "disc"})[1] == [0]
    assert first_objects(path, Suppression(0, 0, 1, first_label=1, classes=4))[1] == [2]
    assert first_objects(path, Suppression(0, 0, 1, classes=91))[1] == [5]  # as they are


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": [(0, 5, [0.1, 0.1, 0.5, 0.5])]}, "not in pixels"),
        ({"rows": [(0, 4, [1, 1, 5, 5])]}, "the category 4"),
        ({"rows": [(7, 5, [1, 1, 5, 5])]}, "No annotation .* has the id"),
        ({"rows": [(0, 5, None)]}, "needs image_id, category_id and bbox"),
        ({"images": [{"id": 1, "file_name": "gone.png"}]}, r"names gone\.png"),
        ({"images": 3}, "not COCO's JSON"),
        (
            {
                "images": [
                    {"id": f"p{n}", "file_name": "2.png", "height": 33, "width": 61} for n in (0, 1)
                ]
            },
            "turned",
        ),
    ],
)
def test_coco_files_that_cannot_be_read(tmp_path, changes, message):
    with pytest.raises(ExportError, match=message):
        first_objects(coco_set(tmp_path, **changes))


def mask_set(home, masks, name="{}.png"):
    folder = write_pictures(home / "images", SIZES[: len(masks)])
    (home / "masks").mkdir()
    for index, mask in enumerate(masks):
        Image.fromarray(np.uint8(mask)).save(home / "masks" / name.format(index))
    return sorted(map(str, folder.iterdir()))


@pytest.mark.parametrize(
    ("values", "classes", "name", "expected"),
    [
        ([0, 2, 255], 3, "{}.png", [0, 2, -1]),
        ([0, 255, 255], 1, "{}_mask.png", [0, 1, 1]),
        ([0, 1, 255], 2, "{}.bmp", [0, 1, -1]),
        ([[0] * 3, [2] * 3, [1] * 3], 3, "{}.png", [0, 2, 1]),
        ([[0] * 3, [9, 0, 0], [1] * 3], 3, "{}.png", "is in colours"),
        ([0, 85, 170], 3, "{}.png", "has the value 170"),
        ([0, 1, 2], 3, "{}.jpg", "is a JPEG"),
        ([0, 1, 2], 3, "a{}.png", r"no mask for 0\.png"),
    ],
)
def test_masks_as_people_save_them(tmp_path, values, classes, name, expected):
    files = mask_set(tmp_path, [[values]], name)
    if isinstance(expected, str):
        with pytest.raises(ExportError, match=expected):
            true_masks(files, classes)(0, (1, 3))
    else:
        assert true_masks(files, classes)(0, (1, 3)).tolist() == [expected]


@pytest.mark.slow
def test_map_from_coco_with_objects_that_the_model_misses(detector, tmp_path):
    """Each class has as many again that nothing finds, so recall ends at a half."""
    rows = []
    for index, size in enumerate(SIZES):
        boxes, _, labels = detected(picture(*size, index), 0.6, 0.3, 40)
        for (x, y, right, lower), label in zip(boxes.tolist(), labels.tolist(), strict=True):
            if right > x and lower > y:
                rows.append((index, (2, 5, 9)[label], [x, y, right - x, lower - y]))
                rows.append((index, (2, 5, 9)[label], [500, 500, 9, 9]))
    task = verify(Detector(), detector[0], coco_set(tmp_path, rows)).task
    assert task.labelled and [score.name for score in task.scores] == ["mAP", "mAP50"]
    for score in task.scores:  # of COCO's 101 steps of recall
        assert (score.model, score.artifact) == pytest.approx([100 * 51 / 101] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [True, False], ids=["mask", "scores"])
def test_miou_and_dice_from_a_folder(masker, tmp_path, is_whole):
    own = segmented(picture(*SIZES[0]), segmenter()).argmax(0).numpy()
    truth = own.copy()
    truth[:20, :28], truth[30:] = 1, 255
    mask_set(tmp_path, [truth])
    if is_whole:
        task = verify(segmenter(), masker[0], tmp_path).task
    else:
        data, x = ImageFolder(tmp_path, None, 0.5, 0.25), torch.zeros(1, 3, 32, 32)
        options = {"data": data, "fit": "letterbox", "metric": "miou"}
        task = export(segmenter(), x, tmp_path / "m.onnx", **options).parity.task
    pairs = [(own[:30] == label, truth[:30] == label) for label in range(3)]
    iou = np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])
    dice = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    for score, expected in zip(task.scores, (100 * iou, 100 * dice), strict=True):
        # Raw scores are judged on the input's coarser pixels.
        assert [score.model, score.artifact] == pytest.approx(
            [expected] * 2, abs=0.1 if is_whole else 5
        )


@pytest.mark.slow
def test_pictures_go_on_the_page_and_not_into_the_json(detector, tmp_path):
    report = detector[1]
    assert "mAP 100.00 in the file" in str(report).splitlines()[1]
    drawn = re.findall(r"data:image/jpeg;base64,([^\"]+)", report.to_html().replace("&#43;", "+"))
    assert len(drawn) == 4 and Image.open(io.BytesIO(base64.b64decode(drawn[0]))).width > 400
    report.save(tmp_path / "r.json")
    assert (tmp_path / "r.json").stat().st_size < len(drawn[0])
    assert load_report(tmp_path / "r.json").parity.task == report.parity.task


@pytest.mark.slow
def test_embeddings_and_the_users_function(exported, tmp_path):
    torch.manual_seed(0)
    model, x = small_net(), 3 * torch.randn(30, 3, 1, 1) + torch.randn(30, 3, 8, 8)
    before = model(x).detach().double()
    model.head.weight.data[0] *= -3
    after = model(x).detach().double()
    cosine, same = (s.artifact for s in verify(model, exported[0], x, metric="cosine").task.scores)
    assert cosine == pytest.approx(float(torch.cosine_similarity(before, after).mean()), abs=1e-5)
    nearest = [
        torch.cdist(*2 * [y / y.norm(dim=1, keepdim=True)]).argsort()[:, 1] for y in (before, after)
    ]
    assert same == pytest.approx(100 * float((nearest[0] == nearest[1]).double().mean())) != 100

    (file := tmp_path / "own.py").write_text("def hit(y, label): return y['output'][label]")
    data = {"input": x, "labels": torch.zeros(30)}
    (score,) = verify(model, exported[0], data, metric=f"{file}:hit").task.scores
    assert (score.model, score.artifact) == pytest.approx(
        [float(y[:, 0].mean()) for y in (after, before)], abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mAP", "mIoU"])
def test_an_int8_pipeline_keeps_a_budget_in_its_own_metric(whole, tmp_path, name):
    data = ImageFolder(write_pictures(tmp_path / "photos", [(32, 32)] * 48), None, 0.5, 0.25)
    options = {"data": data, "precision": "int8", "target": "onnxruntime", "allow_slower": True}
    if name == "mAP":
        nms = {"score": 0.6, "iou": 0.3, "max_detections": 10}
        report = whole(Detector(), outputs=OUTPUTS, nms=nms, max_drop=30, **options)[1]
    else:
        report = whole(segmenter(), mask=True, **options)[1]
    budget, lost = report.quantisation.budget, 100 - report.parity.task.scores[0].artifact
    assert (budget.measure, budget.samples) == (name, 16)
    assert budget.max_drop == (30 if name == "mAP" else 3)
    assert 0 < budget.drop == pytest.approx(lost, abs=3 * budget.standard_error)
