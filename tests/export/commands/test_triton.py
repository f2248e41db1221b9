"""Each configuration is read with Triton's own schema."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch
from google.protobuf import text_format
from torch import nn

from tests.export.engine.support import builds_engines, write_graph
from trainops_export import ExportError, build_engine, export, write_triton_repository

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
    record = build_engine(relu, tmp_path / "m.engine", batch=batch)
    if record.tensorrt == "tensorrt-rtx":
        with pytest.raises(ExportError, match="cannot load an engine of tensorrt-rtx"):
            write_triton_repository(tmp_path / "m.engine", tmp_path / "models")
        replace(record, tensorrt="tensorrt").save(tmp_path / "m.engine.json")
    config, file = config_of(tmp_path / "m.engine", tmp_path)
    assert (config.platform, file, config.max_batch_size) == ("tensorrt_plan", "model.plan", most)
    assert (config.dynamic_batching.preferred_batch_size, config.input[0].dims) == (preferred, dims)


def test_plugins_are_refused(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y) {y = trainops.TrainopsBatchNorm(x)}"
    with pytest.raises(ExportError, match="cannot load TrainopsBatchNorm"):
        write_triton_repository(write_graph(tmp_path / "m.onnx", text), tmp_path / "models")
    assert not (tmp_path / "models").exists()


def test_scalars_have_no_reshape_and_outputs_the_shape_that_the_runtime_infers(tmp_path):
    text = """(float[2, 4] x, float k) => (float y, float[a, b] z) {
        z = Mul(x, k) y = ReduceSum<keepdims=0>(z)
    }"""
    config, _ = config_of(write_graph(tmp_path / "m.onnx", text), tmp_path)
    for scalar in config.input[1], config.output[0]:
        assert scalar.dims == [1] and not scalar.HasField("reshape")
    assert config.output[1].dims == [2, 4]


@pytest.mark.parametrize(
    ("shape", "node", "most"),
    [
        ("m, 4", "Softmax<axis=1>(x)", 32),
        ("n, 4", "Softmax<axis=0>(x)", 0),
        ("m, k", "Gemm<transB=1>(x, x)", 0),
    ],
)
def test_requests_are_batched_only_if_the_model_keeps_them_apart(tmp_path, shape, node, most):
    text = f"(float[n, 4] x) => (float[{shape}] y) {{y = {node}}}"
    assert config_of(write_graph(tmp_path / "m.onnx", text), tmp_path)[0].max_batch_size == most


def test_a_file_is_served_as_it_was_verified(relu, quantised, tmp_path):
    (cuda,) = config_of(relu, tmp_path)[
        0
    ].optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    (group,) = config_of(quantised("int8", "onnxruntime")[0], tmp_path)[0].instance_group
    assert group.kind == schema.ModelInstanceGroup.KIND_CPU


def test_no_model_replaces_another(relu, tmp_path):
    for name in "人脸", "车牌", "a b":
        assert config_of(Path(shutil.copy(relu, tmp_path / f"{name}.onnx")), tmp_path)[0].name
    assert len(list((tmp_path / "models").iterdir())) == 3
    with pytest.raises(ExportError, match='holds the model "a b"'):
        config_of(Path(shutil.copy(relu, tmp_path / "a+b.onnx")), tmp_path)


def test_an_edited_configuration_is_kept(relu, pooling, tmp_path):
    path = Path(shutil.copy(pooling, tmp_path / "m.onnx"))
    config_of(path, tmp_path)
    assert config_of(shutil.copy(relu, path), tmp_path)[0].input[0].dims == [4]
    with (tmp_path / "models/m/config.pbtxt").open("a") as file:
        file.write("instance_group { count: 4 }\n")
    assert config_of(path, tmp_path)[0].instance_group[0].count == 4
    with pytest.raises(ExportError, match="was edited"):
        config_of(shutil.copy(pooling, path), tmp_path)
    assert (tmp_path / "models/m/1/model.onnx").read_bytes() == relu.read_bytes()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_inputs_and_outputs_in_16_bits(tmp_path, precision):
    export(
        nn.Linear(4, 3), torch.randn(2, 4), tmp_path / "m.onnx", precision=precision, cast_io=True
    )
    config, _ = config_of(tmp_path / "m.onnx", tmp_path)
    kinds = {schema.DataType.Name(x.data_type) for x in (*config.input, *config.output)}
    assert kinds == {f"TYPE_{precision.upper()}"} and config.max_batch_size == 32
