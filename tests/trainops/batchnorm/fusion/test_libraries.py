"""What is found in other people's models, and that they still train as they did."""

import os
from collections import Counter

import pytest
import timm
import torch
import torchvision
from timm.models.convmixer import ConvMixer
from timm.models.res2net import Bottle2neck
from torchvision.models import DenseNet, resnet

from tests.trainops.batchnorm.reference import assert_same_step, with_reference
from trainops import convert_sync_batchnorm, fused_layers, fusion_report


def parts_of(model):
    return Counter(part for fusion in fused_layers(model).values() for part in fusion.split("+"))


def hugging_face(name, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(**options)
    model = getattr(transformers, f"{name}ForImageClassification")(config)
    model.register_forward_hook(lambda _, inputs, output: output.logits)
    return model


def monai_unet():
    nets = pytest.importorskip("monai.networks.nets")
    return nets.UNet(2, 3, 2, (4, 8, 8, 16, 16), (2, 2, 2, 2), norm="batch")


def res2net():
    options = {"base_width": 4, "block_args": {"scale": 4}, "num_classes": 5}
    return timm.models.ResNet(Bottle2neck, (1, 1, 1, 1), channels=(16, 16, 32, 32), **options)


def yolo():
    os.environ["YOLO_OFFLINE"] = "1"
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    return tasks.ClassificationModel("yolo11n-cls.yaml", nc=5, verbose=False)


MODELS = {
    "resnet": (
        lambda: resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 5, width_per_group=16),
        {"relu": 13, "max_pool": 1, "add": 4, "residual": 4, "conv": 5, "bn": 5},
    ),
    "mobilenet_v2": (
        lambda: torchvision.models.mobilenet_v2(width_mult=0.25, num_classes=5),
        {"relu6": 35, "add": 11, "conv": 17, "bn": 17},
    ),
    "mobilenet_v3": (
        lambda: torchvision.models.mobilenet_v3_small(width_mult=0.5, num_classes=5, dropout=0.0),
        {"relu": 5, "hardswish": 18, "add": 7, "conv": 7, "bn": 7},
    ),
    "timm_efficientnet": (lambda: timm.create_model("test_efficientnet"), {"silu": 9, "conv": 3}),
    "timm_regnet": (lambda: timm.create_model("regnetx_002"), {"relu": 40, "add": 13}),
    "densenet": (lambda: DenseNet(8, (2, 2), 8, num_classes=5), {"relu": 11, "max_pool": 1}),
    "res2net": (res2net, {"relu": 21, "add": 4}),
    "convmixer": (lambda: ConvMixer(8, 2, num_classes=5), {"gelu": 5, "bn": 5, "add": 2}),
    "hf_resnet": (
        lambda: hugging_face("ResNet", embedding_size=8, hidden_sizes=[32, 64], depths=[1, 2]),
        {"relu": 10, "add": 3},
    ),
    "hf_mobilenet": (lambda: hugging_face("MobileNetV2", depth_multiplier=0.25), {"relu6": 35}),
    "monai": (monai_unet, {"prelu": 8}),
    "ultralytics": (yolo, {"silu": 35}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_library_models(device, name):
    make, expected = MODELS[name]
    model, plain = with_reference(make().train(), device)
    convert_sync_batchnorm(model, fuse=True, fold="always" if device == "cpu" else True)
    assert list(model.state_dict()) == list(plain.state_dict())
    if name == "mobilenet_v3":
        plain.cpu()  # on a GPU, torch's hardswish is right only to float32
    assert_same_step(model, plain, x := torch.randn(4, 3, 48, 48, device=device))
    assert [name for name in fusion_report(model).breaks if name] == []
    with torch.autograd.graph.save_on_cpu():
        assert_same_step(model, plain, x)
    found = parts_of(convert_sync_batchnorm(model, fuse=True))
    assert {part: found[part] for part in expected} == expected
