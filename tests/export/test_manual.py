"""The export pages' examples, today's and the release's, run as printed on tiny models."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

import trainops_export
from tests import manual
from tests.export.commands.test_export import TwoTowers
from tests.export.engine.support import builds_engines, images
from tests.export.models import (
    Composed,
    assert_computes,
    operators,
    randomised,
    run_file,
    small_net,
    write_classes,
)
from tests.export.passes.fold.graphs import Graph
from tests.export.pipeline.support import (
    SIZES,
    Detector,
    detected,
    picture,
    segmenter,
    write_pictures,
)
from tests.export.pipeline.test_metrics import mask_set, yolo_set
from tests.export.quantised import error_of, patterns, pictures, run
from trainops_export import load_model, load_report
from trainops_export.cli import app
from trainops_export.engine._editions import import_edition

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = "export", "data", "folding", "quantisation", "parity", "serving", "tensorrt"
EXAMPLES, RELEASED = (
    {
        (page, number): code
        for page in PAGES
        for number, code in enumerate(manual.examples(f"docs/{page}.md", edition))
    }
    for edition in ("present", "released")
)
EXAMPLES |= {("pipelines", n): code for n, code in enumerate(manual.examples("docs/pipelines.md"))}
TESTED = set()
X = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def example(page, number):
    """The test also runs the release's example in that place, if it was another."""
    TESTED.add(place := (page, number))
    codes = {RELEASED.get(place): f"released {page}.md", EXAMPLES.get(place): f"{page}.md"}
    codes.pop(None, None)
    return pytest.mark.parametrize("code", list(codes), ids=list(codes.values()))


def test_no_example_lacks_a_test():
    assert EXAMPLES.keys() | RELEASED.keys() == TESTED


def shell(code, exit_code=0):
    """What each command printed."""
    printed = []
    for line in re.sub(r"timm:\S+", "timm:local-dir:tiny", code).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        result = CliRunner().invoke(app, arguments)
        assert (program, result.exit_code) == ("trainops", exit_code), result.output
        printed.append(" ".join(result.stdout.split()))
    return printed


def python(code, **names):
    names["trainops_export"] = trainops_export
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(
        "from tests.export.models import small_net as build\n"
        "from tests.export.commands.test_export import TwoTowers\n"
    )
    write_classes(Path("pictures"), list("abcde"), 7)


@pytest.fixture
def model():
    """The one in `exported`, with its weights in last.pt."""
    torch.save((model := small_net()).state_dict(), "last.pt")
    return model


@pytest.fixture
def of_timm(request):
    """The model, and the pictures as it gets them."""
    channels = [8, *[getattr(request, "param", 8)] * 3]
    arguments = {"layers": [1, 1, 0, 0], "channels": channels, "zero_init_last": False}
    model = randomised(timm.create_model("test_resnet", num_classes=5, **arguments))
    declared = {"input_size": [3, 16, 16], "num_classes": 5, "mean": [0.4] * 3, "std": [0.3] * 3}
    config = {"architecture": "test_resnet", "model_args": arguments, "pretrained_cfg": declared}
    Path("tiny").mkdir()
    Path("tiny/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "tiny/model.safetensors")
    prepare = timm.data.create_transform(16, mean=declared["mean"], std=declared["std"])
    folder = torchvision.datasets.ImageFolder("pictures", prepare)
    return model, torch.stack([x for x, _ in folder])


@example("export", 0)
def test_from_a_checkpoint_and_from_hugging_face(code):
    import transformers

    raw, averaged = small_net(10), small_net(10)
    Path("run").mkdir()
    torch.save({"model": raw.state_dict(), "ema": averaged.state_dict()}, "run/last.pt")
    np.save("held_out.npy", X)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=5)
    of_hub = randomised(transformers.ResNetForImageClassification(config))
    for part in of_hub, transformers.ViTImageProcessor(size={"height": 8, "width": 8}):
        part.save_pretrained("microsoft/resnet-50")  # a folder comes before the hub

    assert "on 35 labelled samples" in shell(code)[1]
    assert_computes("model.onnx", averaged, X, tolerance=5e-3)
    assert "fp16" in Path("report.html").read_text()
    expected = of_hub.double()(X.double()).logits.detach()
    np.testing.assert_allclose(run_file("models/r50/1/model.onnx", X)[0], expected, atol=1e-5)


@example("export", 1)
def test_export_in_python(code, model, capsys):
    python(code, model=model, example_inputs=X)
    assert "Parity: passed" in capsys.readouterr().out
    assert_computes("model.onnx", model, X[:1])


@example("export", 2)
def test_dynamic_axes(code):
    shell(code)
    torch.manual_seed(0)
    model, image, ids = TwoTowers().eval().double(), X[..., :5], torch.randint(10, (3, 7))
    expected = model(image.double(), ids=ids)["logits"].detach()
    np.testing.assert_allclose(run_file("model.onnx", image, ids)[0], expected, atol=1e-5)


@example("data", 0)
def test_pictures(code, model, of_timm):
    shutil.copytree("pictures/a", "faces")
    declared, from_flags = shell(code)
    assert "timm's" in declared and "[0.4000, 0.4000, 0.4000]" in declared
    assert "mean [0.5" in from_flags
    assert_computes("r18.onnx", *of_timm)
    assert_computes("face.onnx", model, torch.randn(2, 3, 112, 112))


@example("pipelines", 0)
def test_pipelines(code, of_timm):
    Path("nets.py").write_text(
        "from tests.export.pipeline.support import segmenter as unet, Detector\n"
        "class detector(Detector):\n"
        "    def forward(self, x): return dict(zip(['boxes', 'scores'], super().forward(x)))\n"
    )
    for name, model in ("unet", segmenter()), ("detector", Detector()):
        torch.save(model.state_dict(), f"{name}.pt")
    shutil.rmtree("pictures")
    write_pictures(Path("pictures"))
    yolo_set(Path())
    mask_set(Path("scans"), [np.ones(SIZES[0])])
    classes, boxes, masks = shell(re.sub(r"\d+x\d+ ", "32x32 ", code))
    assert "has the model's top-1 on 100.00%" in classes
    assert re.search(r"mAP [\d.]+ in the model and .* against their labels", boxes)
    assert "data:image/jpeg" in Path("report.html").read_text()
    assert re.search(r"mIoU ([\d.]+) in the model and \1 in the file", masks)


@example("pipelines", 1)
def test_a_pipeline_in_python(code, capsys):
    Image.fromarray(pixels := picture(45, 60)).save("street.jpg", "PNG")
    model = Composed(lambda self, x: dict(zip(["boxes", "scores"], self.net(x), strict=True)))
    model.net = Detector()
    python(
        code.replace("640, 640", "32, 32").replace("mean=0, std=1", "mean=.5, std=.25"), model=model
    )
    labels = detected(pixels, 0.4, 0.7, 100)[2]
    assert [
        int(line.split()[0]) for line in capsys.readouterr().out.splitlines()
    ] == labels.tolist()


@pytest.fixture
def foreign():
    """One batch norm folds and one cannot."""
    g = Graph("n", 3, 8, 8)
    y = g.op("Relu", g.bn(g.conv("x", 3, 4), 4))
    Path("in.onnx").write_bytes(g.model(g.bn(y, 4, name="last")).SerializeToString())
    yield
    assert operators("out.onnx")["BatchNormalization"] == 1
    np.testing.assert_allclose(run("out.onnx", X), run("in.onnx", X), atol=1e-5)


@example("folding", 0)
def test_fold(code, foreign):
    shell(code)
    assert "1 folded, 1 kept" in Path("report.html").read_text()


@example("folding", 1)
def test_fold_in_python(code, foreign, capsys):
    python(code)
    assert re.fullmatch(r"last .*Relu.*\n", capsys.readouterr().out)


@builds_engines
@example("quantisation", 0)
@pytest.mark.parametrize("of_timm", [384], indirect=True)  # a smaller one's engine is refused
def test_int8(code, of_timm, float_patterns):
    shutil.copy(float_patterns, "other.onnx")
    x = pictures(1400)
    best = patterns()(x).topk(2)
    clear = (best.values[:, 0] - best.values[:, 1]).argsort()[700:]  # as a trained model's are
    np.savez("held_out.npz", x=x[clear], labels=best.indices[clear, 0])

    assert "Budget: holds: top-1" in shell(code)[1]
    assert load_report("r50.engine.json").precision == "int8"
    assert 1e-4 < error_of("r50.onnx", *of_timm) < 0.02
    found = run("int8.onnx", x[clear]).argmax(1)
    assert operators("int8.onnx")["QuantizeLinear"]
    assert np.mean(found != best.indices[clear, 0].numpy()) <= 0.005


@example("quantisation", 1)
def test_int8_in_python(code, model, capsys):
    np.save("samples.npy", x := pictures(40))
    python(code, model=model)
    names, harms = zip(*map(str.split, capsys.readouterr().out.splitlines()), strict=True)
    assert sorted(names) == ["conv1", "conv2", "head"]
    assert list(harms) == sorted(harms, key=float, reverse=True)
    assert 1e-4 < error_of("int8.onnx", model, x) < 0.02


def spoil(model):
    model.bn2.running_var[0] *= 1.02
    torch.save(model.state_dict(), "last.pt")
    return model


@example("parity", 0)
def test_verify(code, model, exported):
    shutil.copy(exported[0], "model.onnx")
    np.save("held_out.npy", X)
    assert "on 3 samples" in shell(code)[0]
    spoil(model)
    shell(code, exit_code=1)
    assert "the first that differs is bn2" in Path("report.html").read_text()


@example("parity", 1)
def test_verify_in_python(code, model, exported, capsys):
    shutil.copy(exported[0], "model.onnx")
    python(code, model=model, inputs=X)
    python(code, model=spoil(model), inputs=X)
    assert capsys.readouterr().out == "True None\nFalse bn2\n"


@example("parity", 2)
def test_a_users_own_test(code, model, exported):
    for folder in "deploy", "tests":
        Path(folder).mkdir()
    shutil.copy(exported[0], "deploy/model.onnx")
    np.save("tests/samples.npy", X)
    names = python(code, load_trained_model=lambda: model)
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    test()
    spoil(model)
    with pytest.raises(AssertionError, match="the first that differs is bn2"):
        test()


@example("serving", 0)
def test_profile(code, float_patterns, quantised):
    shutil.copy(float_patterns, "fp32.onnx")
    shutil.copy(quantised("int8", "onnxruntime")[0], "int8.onnx")
    (printed,) = shell(f"{code.strip()} --seconds 0.001")
    for text in printed, Path("speed.html").read_text():
        assert all(word in text for word in ("fp32.onnx", "int8.onnx", "stem.0"))


@builds_engines
@example("serving", 1)
def test_triton(code, model):
    shell(code)
    config = Path("models/net/config.pbtxt").read_text()
    (stored,) = Path("models/net/1").iterdir()
    is_rtx = load_report("net.engine.json").tensorrt == "tensorrt-rtx"  # which Triton cannot load
    assert "max_batch_size: 32" in config and ("tensorrt_plan" in config) != is_rtx
    assert stored.read_bytes() == Path("net.onnx" if is_rtx else "net.engine").read_bytes()


@pytest.fixture
def digits():
    Path("samples").symlink_to(ROOT / "samples")
    Path("outputs").mkdir()
    model = randomised(load_model("samples/digits.py:make_model"))
    torch.save(model.state_dict(), "outputs/digits.pt")
    return model


@builds_engines
@example("tensorrt", 0)
def test_building_an_engine(code, digits):
    shell(code)
    record = load_report("model.engine.json")
    assert (record.precision, record.profile) == ("fp16", {"batch": [1, 16, 64]})
    assert_computes("model.onnx", digits, X[:, :1], tolerance=5e-3)


@pytest.mark.engine
@builds_engines
@pytest.mark.usefixtures("runs_engines")
class TestOnAnEngine:
    @example("tensorrt", 1)
    def test_verify(self, code, digits):
        shell(EXAMPLES["tensorrt", 0])
        assert "Parity: passed" in shell(code)[0]

    @example("tensorrt", 2)
    def test_engine(self, code, net, built):
        shutil.copy(built(), "model.engine")
        logits = python(code, images=(x := images()))["logits"]
        torch.testing.assert_close(logits, net(x), rtol=1e-4, atol=1e-5)

    @example("tensorrt", 3)
    def test_plugins_in_a_runtime_of_ones_own(self, code, net, built):
        path, x, y = built(batch_norm="plugin"), images().cuda(), torch.empty(4, 5).cuda()
        trt = import_edition(load_report(f"{path}.json").tensorrt)
        execute = python(code)["execute"]
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(path.read_bytes())
        context = engine.create_execution_context()
        context.set_input_shape("x", tuple(x.shape))
        context.set_tensor_address("x", x.data_ptr())
        context.set_tensor_address("output", y.data_ptr())
        execute(context, torch.cuda.current_stream().cuda_stream)
        torch.testing.assert_close(y.cpu(), net(x.cpu()), rtol=1e-4, atol=1e-5)

    @example("tensorrt", 4)
    def test_validation_loss(self, code, net, exported_as):
        shutil.copy(exported_as(), "model.onnx")
        x, labels = images(), torch.tensor([0, 4, 1, 2])
        expected = F.cross_entropy(net(x), labels, label_smoothing=0.1)
        loss = python(code, images=x, labels=labels)["loss"]
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
