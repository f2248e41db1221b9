"""Each configuration is read with Triton's own schema."""

import onnx
import pytest
from google.protobuf import text_format

from tests.export.engine.support import builds_engines, write_graph
from trainops_export import ExportError, build_engine, write_triton_repository

pytestmark = pytest.mark.slow

schema = pytest.importorskip("tritonclient.grpc", exc_type=ImportError).model_config_pb2


def config_of(artifact, folder):
    home = write_triton_repository(artifact, folder / "models")
    config = text_format.Parse((home / "config.pbtxt").read_text(), schema.ModelConfig())
    (stored,) = (home / "1").iterdir()
    assert config.name == home.name and stored.read_bytes() == artifact.read_bytes()
    return config, stored.name


def test_an_onnx_file_with_odd_names(tmp_path):
    text = (
        "(int64[n, length] x) => (bool[n] y) {z = ArgMax<axis=1, keepdims=0>(x) y = Cast<to=9>(z)}"
    )
    model = onnx.load(write_graph(tmp_path / "m.onnx", text))
    model.graph.input[0].name = model.graph.node[0].input[0] = name = 'é" }\n\\'
    onnx.save(model, tmp_path / "my model.onnx")
    config, file = config_of(tmp_path / "my model.onnx", tmp_path)
    assert (config.platform, file, config.max_batch_size) == ("onnxruntime_onnx", "model.onnx", 32)
    (x,), (y,) = config.input, config.output
    assert (x.name, x.data_type, x.dims) == (name, schema.TYPE_INT64, [-1])
    assert (y.data_type, y.dims, y.HasField("reshape")) == (schema.TYPE_BOOL, [1], True)


def test_outputs_without_a_batch_switch_batching_off(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[n, 4] x) => (int64[2, k] y) {y = NonZero(x)}")
    config, _ = config_of(path, tmp_path)
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 4])
    assert not config.HasField("dynamic_batching")


@builds_engines
@pytest.mark.parametrize(
    ("batch", "most", "preferred", "dims"), [("1:4:6", 6, [4], [4]), ("2:4:6", 0, [], [-1, 4])]
)
def test_batch_sizes_agree_with_the_engines_profile(relu, tmp_path, batch, most, preferred, dims):
    build_engine(relu, tmp_path / "m.engine", batch=batch)
    config, file = config_of(tmp_path / "m.engine", tmp_path)
    assert (config.platform, file, config.max_batch_size) == ("tensorrt_plan", "model.plan", most)
    assert (config.dynamic_batching.preferred_batch_size, config.input[0].dims) == (preferred, dims)


def test_plugins_are_refused(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y) {y = trainops.TrainopsBatchNorm(x)}"
    with pytest.raises(ExportError, match="cannot load TrainopsBatchNorm"):
        write_triton_repository(write_graph(tmp_path / "m.onnx", text), tmp_path / "models")
    assert not (tmp_path / "models").exists()
