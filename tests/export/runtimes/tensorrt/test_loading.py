"""Engines that must not load, each with its cause and its fix."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.export.engine.support import builds_engines, images, only_rtx, without_gpu
from trainops_export import Engine, ExportError, load_report, verify
from trainops_export.engine._editions import import_edition
from trainops_export.engine._record import read_record, record_path, source_of
from trainops_export.runtimes.tensorrt._engine import _runner_class, load_cuda_runtime

pytestmark = builds_engines


@pytest.fixture
def engine(built, tmp_path):
    shutil.copytree(built(batch_norm="plugin", precision="fp32").parent, tmp_path / "copy")
    return tmp_path / "copy" / "net.engine"


def edit_record(engine, **changes):
    path = record_path(engine)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: b"", "is empty"),
        (lambda plan: plan[:10], "cut short"),
        (lambda plan: plan[: len(plan) // 2], "cut short"),
        (lambda plan: b"PK" * 5000, "replaced|not a TensorRT engine"),
    ],
)
def test_a_damaged_or_foreign_file(engine, has_record, damage, message):
    engine.write_bytes(damage(engine.read_bytes()))
    if not has_record:
        record_path(engine).unlink()
    with pytest.raises(ExportError, match=message):
        Engine(engine)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"plugins": ["TrainopsFuture"]}, "TrainopsFuture, which is not registered"),
        ({"version": 2}, "Upgrade trainops"),
        pytest.param(
            {"tensorrt_version": "0.9"},
            r"built by \S+ 0.9.*pip install \S+==0.9",
            marks=without_gpu,
        ),
        pytest.param({"tensorrt": "tensorrt"}, "pip install tensorrt`", marks=without_gpu),
    ],
)
def test_the_record_explains_a_mismatch(engine, changes, message):
    edit_record(engine, **changes)
    with pytest.raises(ExportError, match=message):
        Engine(engine)


@without_gpu
def test_an_engine_that_cannot_run_here_has_not_passed(net, engine):
    report = verify(net, engine, images(), backend="tensorrt")
    assert (report.status, report.passed) == ("built, not run", False)
    assert "intact" in report.notes[0]


@only_rtx
def test_polygraphy_is_pointed_at_the_engines_edition():
    runner = sys.modules[_runner_class("tensorrt-rtx").__module__]
    assert runner.trt.ICudaEngine is import_edition("tensorrt-rtx").ICudaEngine


@pytest.mark.slow
def test_a_changed_onnx_file_is_not_taken_for_the_source(built, exported_as):
    engine = built(batch_norm="plugin", precision="fp32")
    record = read_record(engine)
    assert source_of(engine, record).samefile(exported_as(batch_norm="plugin", precision="fp32"))
    record.onnx = str(exported_as())
    assert source_of(engine, record) is None


def test_a_version_1_record_opens(tmp_path):
    (tmp_path / "a.json").write_text("""{
        "format": "EngineReport", "version": 1, "notes": [], "path": "a", "bytes": 9, "sha256": "",
        "tensorrt": "tensorrt", "tensorrt_version": "10.13.3.9", "precision": "fp16",
        "tf32": false, "workspace_bytes": null, "profile": {"batch": [1, 8, 32]}, "plugins": [],
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}], "outputs": [],
        "onnx": "a.onnx", "onnx_sha256": "", "parity": null}""")
    record = load_report(tmp_path / "a.json")
    assert (record.inputs[0].shape, record.profile) == (["batch", 3], {"batch": [1, 8, 32]})


@builds_engines
def test_the_cuda_runtime_of_a_pip_install_is_found():
    if not list(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so*")):
        pytest.skip("torch brought no CUDA runtime")
    from polygraphy import cuda

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LD_LIBRARY_PATH", raising=False)
        patch.setattr(cuda.cuda, "G_CUDA", None)
        load_cuda_runtime()
        assert "site-packages" in cuda.wrapper().handle._name
        assert "LD_LIBRARY_PATH" not in os.environ
