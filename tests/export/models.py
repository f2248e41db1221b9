"""Small models whose statistics are randomised: fresh ones make any fold look right."""

from collections import Counter, OrderedDict

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import nn


def randomised(model):
    generator = torch.Generator().manual_seed(1)
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.5, generator=generator)
            module.running_var.uniform_(0.5, 2, generator=generator)
            if module.weight is not None:
                module.weight.data.uniform_(0.5, 1.5, generator=generator)
                module.bias.data.normal_(0, 0.5, generator=generator)
    return model.eval()


def small_net(classes=5, norm=nn.BatchNorm2d):
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 8, 3, padding=1, bias=False),
        bn1=norm(8),
        act1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(8, 8, 3, padding=1),
        bn2=norm(8),
        act2=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(0.5),
        head=nn.Linear(8, classes),
    )
    return randomised(nn.Sequential(layers))


class Composed(nn.Module):
    """`Composed(lambda self, x: self.bn(x), bn=...)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        randomised(self)

    def forward(self, x):
        return self.function(self, x)


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def run_file(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)


def assert_computes(path, model, x, tolerance=1e-5):
    """Against float64 torch, with none of the package's own parity code."""
    with torch.no_grad():
        expected = model.double()(x.double()).numpy()
    model.float()
    (actual,) = run_file(path, x)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def write_classes(folder, names, each):
    """Pictures of noise in mixed sizes. Each class has a colour of its own."""
    random = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        colour = random.integers(0, 200, 3)
        for index in range(each):
            pixels = colour + random.integers(0, 56, (*random.integers(12, 30, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder
