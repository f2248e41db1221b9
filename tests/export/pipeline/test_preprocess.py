"""The graph's first steps against each library's own transform."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tests.export.engine.support import builds_engines
from tests.export.models import operators, randomised, small_net
from tests.export.pipeline.support import answers, letterboxed, picture
from trainops_export import ExportError, ImageFolder, build_engine, export, fold, verify
from trainops_export.graph._builder import Builder
from trainops_export.load._declared import TRANSFORM_KEY, declared_by, inside_detector
from trainops_export.load._fit import prepared
from trainops_export.load._preprocessing import preprocessing_for
from trainops_export.passes.pipeline._pictures import fitted

# Smaller and larger than any input, odd, square, and strips beyond a limit on the long side.
SIZES = [(7, 9), (32, 32), (33, 47), (49, 98), (301, 203), (17, 160), (150, 11), (2, 2)]


def of_timm(**declared):
    config = {"input_size": (3, 24, 24), "crop_pct": 0.9, "interpolation": "bicubic"} | declared
    model = SimpleNamespace(pretrained_cfg=config)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    grey = config["input_size"][0] == 1
    return declared_by(model).fit, lambda p: transform(p.convert("L") if grey else p)


def of_torchvision(weights, **arguments):
    preset = weights.DEFAULT.transforms(**arguments)
    return declared_by(SimpleNamespace(**{TRANSFORM_KEY: preset})).fit, preset


def of_detector(**arguments):
    transform = GeneralizedRCNNTransform(49, 80, [0.4] * 3, [0.2] * 3, 1, **arguments).eval()
    as_tensor = torchvision.transforms.ToTensor()
    own = inside_detector(SimpleNamespace(transform=transform))
    return own.fit, lambda p: transform([as_tensor(p)])[0].tensors[0]


def of_hub(folder, kind, **arguments):
    import transformers

    (processor := getattr(transformers, f"{kind}ImageProcessor")(**arguments)).save_pretrained(
        folder
    )
    model = SimpleNamespace(main_input_name="pixel_values", name_or_path=folder)
    return declared_by(model).fit, lambda p: processor(p, return_tensors="pt").pixel_values[0]


def of_flags():
    folder = ImageFolder("", None, 0.5, 0.25, fit="letterbox")
    return preprocessing_for(folder, None, 3, (32, 32)).fit, lambda p: letterboxed(np.array(p))[0][
        0
    ]


models = torchvision.models
TRANSFORMS = {
    "timm": lambda _: of_timm(),
    "timm, squashed": lambda _: of_timm(crop_mode="squash", interpolation="bilinear"),
    "timm, grey": lambda _: of_timm(input_size=(1, 24, 24), mean=(0.3,), std=(0.2,)),
    "classifier": lambda _: of_torchvision(models.ResNet18_Weights, crop_size=23, resize_size=26),
    "segmenter": lambda _: of_torchvision(models.segmentation.FCN_ResNet50_Weights, resize_size=20),
    "detector": lambda _: of_detector(),
    "SSD": lambda _: of_detector(fixed_size=(20, 30)),
    "DETR": lambda home: of_hub(home, "Detr", size={"shortest_edge": 24, "longest_edge": 40}),
    "ConvNeXt": lambda home: of_hub(home, "ConvNext", size={"shortest_edge": 24}),
    "ViT": lambda home: of_hub(home, "ViT", size={"height": 20, "width": 30}),
    "letterbox": lambda _: of_flags(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_graph_gives_the_librarys_pixels(tmp_path, name):
    fit, transform = TRANSFORMS[name](tmp_path)
    g, x = Builder("g"), ir.val("x", ir.DataType.UINT8, ir.Shape([1, "h", "w", 3]))
    y = fitted(g, g.of(x), fit)[0].value
    graph = ir.Graph([x], [y], nodes=g.nodes, opset_imports={"": 18}, name="g")
    file = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    mean, std = (torch.tensor(numbers)[:, None, None] for numbers in (fit.mean, fit.std))
    for pixels in (picture(*size) for size in SIZES):
        expected = transform(Image.fromarray(pixels))
        in_graph = torch.from_numpy(session.run(None, {"x": pixels[None]})[0][0])
        in_python = 255 * (prepared(fit, Image.fromarray(pixels)) * std + mean)
        for actual in in_graph, in_python:
            assert actual.shape == expected.shape
            off = (actual - 255 * (expected * std + mean)).abs()
            assert off.max() < (0.01 if fit.library == "torch" else 2.01)
            # Ties are common only at a few ratios, and may round the other way.
            assert off.mean() < (0.02 if pixels.shape[:2] == (301, 203) else 0.3)


def declaring(model, **declared):
    model.pretrained_cfg = {"input_size": (3, 16, 16), "crop_pct": 0.8} | declared
    return model


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    path, model = tmp_path_factory.mktemp("classifier") / "m.onnx", declaring(small_net())
    return path, model, export(model, None, path, preprocess=True)


@pytest.mark.slow
def test_a_classifier_takes_pictures_of_any_size(classifier):
    path, model, report = classifier
    assert list(map(str, report.inputs)) == ["pictures uint8[batch, height, width, 3]"]
    assert "made-up pictures" in report.parity.data and report.parity.outputs[0].top1_agreement == 1
    transform = timm.data.create_transform(16, crop_pct=0.8, interpolation="bicubic")
    pictures = [picture(45, 70, seed) for seed in range(3)]
    x = torch.stack([transform(Image.fromarray(pixels)) for pixels in pictures])
    expected = model.double()(x.double()).detach()
    model.float()
    torch.testing.assert_close(answers(path, *pictures)[0].double(), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", [{"mean": (0.49, 0.46, 0.41)}, {"crop_pct": 0.9}, {"interpolation": "bilinear"}]
)
def test_a_file_that_prepares_them_otherwise_fails(classifier, photos, other):
    torch.manual_seed(0)
    report = verify(declaring(small_net(), **other), classifier[0], photos)
    assert (report.status, report.first_divergence) == ("failed", "preprocessing")


@pytest.mark.slow
def test_a_small_fault_behind_the_resizing_is_found(classifier, photos, tmp_path):
    torch.manual_seed(0)
    model = declaring(small_net())
    fold(classifier[0], tmp_path / "again.onnx")
    assert verify(model, tmp_path / "again.onnx", photos).passed
    model.bn2.running_var[0] *= 1.02
    assert verify(model, classifier[0], photos).first_divergence == "bn2"


@pytest.mark.slow
def test_normalising_is_folded_where_that_is_exact(classifier, detector):
    def before_the_conv(path):
        nodes = onnx.load(path).graph.node
        source = next(node for node in nodes if node.op_type == "Conv").input[0]
        return source, next(node.op_type for node in nodes if source in node.output)

    assert before_the_conv(detector[0])[0] == "trainops.pixels"
    assert before_the_conv(classifier[0])[1] == "Add"  # its conv pads, so the mean stays


@pytest.mark.slow
def test_a_condition_of_the_network_holds_behind_the_resizing(tmp_path, photos):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(-x if x.shape[3] > 400 else x)

    model = randomised(Branching(nn.Conv2d(3, 2, 1)))
    weights = torchvision.models.segmentation.FCN_ResNet50_Weights.DEFAULT
    vars(model)[TRANSFORM_KEY] = weights.transforms(resize_size=16)
    report = export(model, None, path := tmp_path / "m.onnx", data=photos, preprocess=True)
    assert [condition.rule for condition in report.parity.conditions] == ["resized_width <= 400"]
    assert answers(path, picture(32, 800))[0].shape == (1, 2, 16, 400)
    with pytest.raises(Exception, match="right only where resized_width <= 400"):
        answers(path, picture(10, 260))


@builds_engines
@pytest.mark.slow
def test_its_engine_takes_pictures_without_a_range(classifier, tmp_path):
    assert build_engine(classifier[0], tmp_path / "m.engine").profile["width"] == [32, 640, 2048]
    assert "Resize" not in operators(classifier[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": torch.zeros(2, 3, 8, 8)}, "takes pictures"),
        ({"data": ImageFolder(".", np.array)}, "cannot put the given array into a graph"),
        ({"preprocess": ImageFolder("", interpolation="nearest")}, "no nearest resizing"),
        (
            {"preprocess": ImageFolder("", resize=20), "fit": "stretch"},
            "--resize is for --fit crop",
        ),
        ({"mask": True}, "covers the whole picture"),
        ({"mask": True, "fit": "stretch"}, r"--mask needs scores of .* \[1, 5\]"),
        ({"nms": True}, "--nms needs the outputs boxes"),
        ({"nms": {"score": 25}}, "from 0 to 1"),
        ({"dynamic": ["height"]}, "Leave out --dynamic"),
        ({"preprocess": False, "fit": "crop"}, "--fit applies to pictures"),
        ({"metric": "map"}, "goes with --nms"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(ExportError, match=message):
        export(declaring(small_net()), None, tmp_path / "m.onnx", **{"preprocess": True} | options)
    assert not list(tmp_path.iterdir())
