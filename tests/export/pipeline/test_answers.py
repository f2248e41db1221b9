"""Boxes and masks in the picture's pixels, against torchvision's functions and each library."""

import onnx
import pytest
import torch
import torchvision
from onnx import numpy_helper
from PIL import Image
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from tests.export.engine.support import builds_engines, needs_provider
from tests.export.models import operators, randomised, run_file
from tests.export.pipeline.support import (
    OUTPUTS,
    Detector,
    answers,
    assert_detections,
    detected,
    letterboxed,
    picture,
    segmented,
    segmenter,
)
from trainops_export import ParityError, build_engine, export, load_model, verify

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [(90, 50), (17, 64), (32, 32)])
def test_detections_of_a_batch(detector, size):
    pictures = [picture(*size, seed) for seed in range(3)]
    found = answers(detector[0], *pictures)
    assert [y.shape for y in found] == [(3,), (3, 40, 4), (3, 40), (3, 40)] and found[0].all()
    for row, pixels in enumerate(pictures):
        # A pixel in 10,000 rounds the other way than in Pillow.
        assert_detections(found, row, *detected(pixels, 0.6, 0.3, 40), pixels=0.05, off=2e-3)


def test_without_preprocessing_and_at_the_limit(tmp_path):
    x, nms = letterboxed(pixels := picture(32, 32))[0].float(), {"max_detections": 5}
    report = export(Detector(), x, path := tmp_path / "m.onnx", outputs=OUTPUTS, nms=nms)
    assert "at most 5 detections" in str(report)
    found = list(map(torch.from_numpy, run_file(path, x)))
    assert_detections(found, 0, *detected(pixels, 0.25, 0.7, 5))
    assert found[0] == 5 and not {"NonZero", "NonMaxSuppression"} & operators(path).keys()


@pytest.mark.parametrize(("old", "new"), [(0.3, 0.35), (0.6, 0.63)], ids=["iou", "score"])
def test_another_threshold_in_the_graph_fails(detector, photos, tmp_path, old, new):
    file = onnx.load(detector[0])
    loop = next(node for node in file.graph.node if node.op_type == "Loop")
    for node in (*file.graph.node, *loop.attribute[0].g.node):
        value = node.op_type == "Constant" and numpy_helper.to_array(node.attribute[0].t)
        if value is not False and value.shape == () and abs(value - old) < 1e-6:
            node.attribute[0].t.CopyFrom(numpy_helper.from_array(value + (new - old)))
    onnx.save(file, tmp_path / "m.onnx")
    report = verify(Detector(), tmp_path / "m.onnx", photos)
    assert report.status == "failed" and "no partner" in report.outputs[0].problem


def test_a_detector_that_finds_nothing_is_no_pass(whole):
    with pytest.raises(ParityError, match="found nothing in any picture"):
        whole(Detector(), outputs=OUTPUTS, nms={"score": 0.9999999})


@pytest.mark.parametrize("size", [(90, 50), (17, 64)])
def test_a_mask_of_the_pictures_size(masker, size):
    pictures = [picture(*size, seed) for seed in range(2)]
    for mask, pixels in zip(answers(masker[0], *pictures)[0], pictures, strict=True):
        expected = segmented(pixels, segmenter()).argmax(0)
        assert len(expected.unique()) == 3 and (mask != expected).float().mean() < 2e-3


def test_a_single_map_of_probabilities_in_half_precision_and_a_fixed_batch(whole):
    model = nn.Sequential(segmenter(1), nn.Sigmoid())
    path, _ = whole(model, batch=2, mask=True, precision="fp16", cast_io=True, static_batch=True)
    expected = segmented(pixels := picture(50, 70), model)[0] > 0.5
    assert 0.05 < expected.float().mean() < 0.95
    assert (answers(path, pixels, pixels)[0][1] != expected).float().mean() < 5e-3


def lively(model):
    """torchvision starts its heads so that every score is the same."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=1)
    return randomised(model)


def of_torchvision(kind):
    stages = nn.Sequential(*(nn.Conv2d(n, 8, k, k) for n, k in [(3, 8), (8, 2)]))
    body = BackboneWithFPN(stages, {"0": "0", "1": "1"}, [8, 8], 32)
    anchors = AnchorGenerator([(16,), (32,), (64,)], [(0.5, 1)] * 3)
    sizes = {"min_size": 50, "max_size": 70}
    if kind == "SSD":
        body.out_channels = [32] * 3
        model = detection.ssd.SSD(
            body, DefaultBoxGenerator([[2]] * 3), (64, 64), 4, topk_candidates=9
        )
    elif kind == "Faster R-CNN":
        pool = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=24)
        counts = {"rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_test": 60}
        model = detection.FasterRCNN(
            body, 3, rpn_anchor_generator=anchors, box_roi_pool=pool, fixed_size=(70, 50), **counts
        )
    elif kind == "FCOS":
        anchors = AnchorGenerator([(8,), (16,), (32,)], [(1,)] * 3)
        head = detection.fcos.FCOSHead(32, 1, 3, num_convs=0)
        head.regression_head.bbox_reg.bias.data += 2
        model = detection.FCOS(body, 3, anchor_generator=anchors, head=head, fixed_size=(70, 50))
    else:
        # Its coarsest map is one pixel on these pictures, and more on a wide one.
        body = BackboneWithFPN(nn.Sequential(nn.Conv2d(3, 8, 32, 32)), {"0": "0"}, [8], 32)
        anchors = AnchorGenerator([(16,), (32,)], [(0.5, 1, 2)] * 2)
        limits = {"score_thresh": 0.005, "topk_candidates": 20}
        model = detection.RetinaNet(body, 3, anchor_generator=anchors, **limits, **sizes)
    return lively(model)


@pytest.mark.parametrize("kind", ["SSD", "RetinaNet", "FCOS", "Faster R-CNN"])
def test_torchvisions_detectors(tmp_path, photos, kind):
    model, path = of_torchvision(kind), tmp_path / "m.onnx"
    report = export(model, None, path, data=photos, preprocess=True, nms=True)
    assert report.captured_by == "torch.export"
    pictures = [picture(37, 81, seed) for seed in range(2)]
    found = answers(path, *pictures)
    with torch.no_grad():
        own = model.double()([torch.tensor(x).permute(2, 0, 1).double() / 255 for x in pictures])
    for row, each in enumerate(own):
        assert len(each["scores"]) > 5
        assert_detections(found, row, each["boxes"], each["scores"], each["labels"], pixels=5e-3)


def test_a_detector_of_hugging_face(tmp_path, photos):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.YolosConfig(
        image_size=[32, 32], patch_size=8, num_hidden_layers=1, num_detection_tokens=9, **sizes
    )
    config.num_labels, config.use_mid_position_embeddings = 3, False
    model = lively(transformers.YolosForObjectDetection(config))
    model.vit.embeddings.detection_tokens.data.normal_()
    processor = transformers.DetrImageProcessor(size={"height": 32, "width": 32})
    for part in model, processor:
        part.save_pretrained(tmp_path)
    loaded, path = load_model(f"hf:{tmp_path}"), tmp_path / "m.onnx"
    export(loaded, None, path, data=photos, preprocess=True, nms={"score": 0.2})

    x = processor(Image.fromarray(pixels := picture(32, 32)), return_tensors="pt").pixel_values
    with torch.no_grad():
        (own,) = processor.post_process_object_detection(
            model.double()(x.double()), 0.2, [(32, 32)]
        )
    order = own["scores"].argsort(descending=True)
    assert len(order) > 2
    assert_detections(
        answers(path, pixels), 0, *(own[n][order] for n in ("boxes", "scores", "labels"))
    )


@builds_engines
@pytest.mark.parametrize("name", ["detector", "masker"])
def test_it_builds_without_a_plugin(request, tmp_path, name):
    report = build_engine(request.getfixturevalue(name)[0], tmp_path / "m.engine")
    assert report.bytes and not report.plugins


@builds_engines
@pytest.mark.slow
def test_a_detector_with_several_levels_builds(tmp_path):
    path = tmp_path / "m.onnx"
    export(of_torchvision("RetinaNet"), None, path, preprocess=True, nms=True, check=False)
    assert not build_engine(path, tmp_path / "m.engine").plugins


@pytest.mark.gpu
@needs_provider
def test_on_the_cuda_provider(detector, masker, photos):
    for model, (path, _) in (Detector(), detector), (segmenter(), masker):
        assert verify(model, path, photos, backend="onnxruntime-cuda").passed


@pytest.mark.engine
@builds_engines
@pytest.mark.usefixtures("runs_engines")
def test_on_an_engine(detector, masker, photos, tmp_path):
    for model, (path, _) in (Detector(), detector), (segmenter(), masker):
        build_engine(
            path, tmp_path / "m.engine", ranges=dict.fromkeys(["height", "width"], "8:64:256")
        )
        assert verify(model, tmp_path / "m.engine", photos).passed
