import functools

import pytest
import torch

from tests.export.engine.support import Net, images, trained, write_graph
from tests.export.models import small_net
from tests.export.quantised import every_layer, patterns, pictures
from trainops_export import Engine, build_engine, export, quantize
from trainops_export.runtimes._backend import CannotRunHere
from trainops_export.timing._race import Contestant


@pytest.fixture(autouse=True)
def races_are_tied(monkeypatch):
    """Both graphs run, but the machine's load must decide no test. `test_speed.py` sets times."""
    run = Contestant.milliseconds
    monkeypatch.setattr(Contestant, "milliseconds", lambda self: 0 * run(self) + 0.01)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`small_net()` with seed 0, folded: the file and the report. Tests must not change them."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("exported") / "net.onnx"
    return path, export(small_net(), torch.randn(1, 3, 8, 8), path)


@pytest.fixture(scope="session")
def net():
    torch.manual_seed(0)
    return trained(Net())


@pytest.fixture(scope="session")
def exported_as(net, tmp_path_factory):
    """`exported_as(batch_norm, precision)`: the net's ONNX file. Tests share it: change nothing."""

    @functools.cache
    def make(batch_norm, precision):
        path = tmp_path_factory.mktemp("exported") / "net.onnx"
        export(net, images(), path, batch_norm=batch_norm, precision=precision, check=False)
        return path

    return lambda batch_norm="fold", precision="fp32": make(batch_norm, precision)


@pytest.fixture(scope="session")
def built(exported_as, tmp_path_factory):
    """`built(**options)`: the engine of `exported_as(**options)`, shared in the same way."""

    @functools.cache
    def make(source):
        path = tmp_path_factory.mktemp("built") / "net.engine"
        build_engine(source, path, batch="1:4:16")
        return path

    return lambda **options: make(exported_as(**options))


@pytest.fixture(scope="session")
def runs_engines(built):
    if not torch.cuda.is_available():
        pytest.skip("executing an engine needs a GPU that TensorRT supports")
    pytest.importorskip("pycuda")
    try:
        Engine(built()).close()
    except CannotRunHere as reason:
        pytest.skip(str(reason))


@pytest.fixture
def relu(tmp_path):
    return write_graph(tmp_path / "relu.onnx", "(float[n, 4] x) => (float[n, 4] y) {y = Relu(x)}")


@pytest.fixture
def pooling(tmp_path):
    text = "(float[batch, 3, height, width] x) => (float[batch, 3, 1, 1] y) {y = GlobalMaxPool(x)}"
    return write_graph(tmp_path / "pooling.onnx", text)


@pytest.fixture(scope="session")
def float_patterns(tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "fp32.onnx"
    export(patterns(), pictures(1), path, check=False)
    return path


@pytest.fixture(scope="session")
def quantised(float_patterns, tmp_path_factory):
    """`quantised(precision, target)`: the file and report of `patterns()`, with no layer spared."""

    @functools.cache
    def make(precision, target):
        path, data = tmp_path_factory.mktemp("quantised") / "net.onnx", pictures(128)
        options = every_layer(target)
        return path, quantize(float_patterns, path, data, precision=precision, **options)

    return lambda precision="int8", target="tensorrt": make(precision, target)
