"""What needs no GPU: TensorRT's protocol, the fields, and compiling the kernels."""

import subprocess
import sys

import numpy as np
import pytest

import trt_plugins
from tests.trt_plugins.support import installed, needs_tensorrt
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins import PluginError, _fields
from trt_plugins._batch_norm import LEAKY_RELU, RELU, SILU, BatchNorm
from trt_plugins._cross_entropy import CrossEntropy
from trt_plugins._gpu import compile_kernel
from trt_plugins._plugin import Tensor, fields_of
from trt_plugins._probe import ParityProbe
from trt_plugins._registry import PLUGINS, find_tensorrt


def create(name, **arrays):
    trt_plugins.register()
    trt = find_tensorrt()
    creator = trt.get_plugin_registry().get_creator(name, "1", "")
    fields = _fields.to_collection(trt, arrays)
    return creator.create_plugin("head.bn", fields, trt.TensorRTPhase.RUNTIME)


def tensors(*descriptions):
    return [Tensor(256, type_, shape) for type_, shape in descriptions]


def test_importing_loads_no_heavy_package():
    heavy = "{'torch', 'trainops', 'pycuda', 'cuda', 'tensorrt', 'tensorrt_rtx'}"
    script = f"import sys, trt_plugins; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_tensorrt
def test_registering_twice_leaves_one_creator_for_each_plugin():
    trt_plugins.register()
    trt_plugins.register(find_tensorrt())
    names = [creator.name for creator in find_tensorrt().get_plugin_registry().all_creators]
    assert [names.count(plugin.name) for plugin in PLUGINS] == [1, 1, 1]


@needs_tensorrt
@pytest.mark.parametrize(
    "settings",
    [BatchNorm(0.25, LEAKY_RELU, 0.5), ParityProbe(), CrossEntropy(-(2**31), 0.5, 2.0)],
)
def test_fields_survive_serialisation(settings):
    running = StandalonePlugin(settings).running
    assert isinstance(running, find_tensorrt().IPluginV3)
    assert fields_of(running) == fields_of(settings)


@needs_tensorrt
def test_version_1_fields_are_read_and_copied():
    stored = {
        "version": np.int32([1]),
        "epsilon": np.float32([0.25]),
        "activation": np.int32([3]),
        "slope": np.float32([0.5]),
    }
    plugin = create("TrainopsBatchNorm", **stored)
    for array in stored.values():
        array[:] = 0
    assert fields_of(plugin) == {"epsilon": 0.25, "activation": SILU, "slope": 0.5}


@needs_tensorrt
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("TrainopsParityProbe", {"version": np.int32([2])}, "version 2.*Upgrade"),
        ("TrainopsBatchNorm", {"eps": np.float32([1])}, "field 'eps'"),
        ("TrainopsBatchNorm", {"slope": np.float32([1, 2])}, "field 'slope'"),
        ("TrainopsBatchNorm", {"epsilon": np.float32([np.nan])}, "epsilon"),
        ("TrainopsBatchNorm", {"activation": np.int32([4])}, "activation 4"),
        ("TrainopsCrossEntropy", {"label_smoothing": np.float32([2])}, "label_smoothing"),
        ("TrainopsCrossEntropy", {"z_loss": np.float32([-1])}, "z_loss"),
    ],
)
def test_bad_fields_are_refused_and_the_error_is_kept_once(name, fields, message):
    with pytest.raises(PluginError):
        create(name, **fields)
    with pytest.raises(PluginError, match=f"head.bn.*{message}"):
        trt_plugins.raise_if_failed()
    trt_plugins.raise_if_failed()


@pytest.mark.parametrize(
    ("plugin", "inputs", "message"),
    [
        (BatchNorm(), [("HALF", (2, 3))] + [("FLOAT", (4,))] * 4, "each statistic"),
        (BatchNorm(), [("HALF", (2, 3))] + [("FLOAT", (3,))] * 4 + [("HALF", (1, 3))], "residual"),
        (ParityProbe(), [("FLOAT", (2, 1)), ("FLOAT", (2,))], "reference is"),
        (CrossEntropy(), [("FLOAT", (2, 5)), ("INT64", (2, 1))], "labels"),
    ],
)
def test_nothing_is_broadcast(plugin, inputs, message):
    with pytest.raises(PluginError, match=message):
        plugin.launches(tensors(*inputs), tensors(*inputs[:2]), 0)


@pytest.mark.slow
@pytest.mark.skipif(not installed("cuda"), reason="needs cuda-bindings")
@pytest.mark.parametrize(
    ("type_", "activation", "architecture"),
    [
        ("FLOAT", LEAKY_RELU, "sm_75"),
        ("HALF", RELU, "sm_75"),
        ("BF16", SILU, "sm_90"),
        ("BF16", RELU, "sm_75"),
    ],
)
def test_every_kernel_compiles(type_, activation, architecture):
    x = type_, (2, 8)
    for plugin, inputs in [
        (BatchNorm(activation=activation), [x, *[("FLOAT", (8,))] * 4, x]),
        (ParityProbe(), [x, ("FLOAT", (2, 8))]),
        (CrossEntropy(), [x, ("INT64", (2,))]),
    ]:
        for launch in plugin.launches(tensors(*inputs), tensors(x, x), 0):
            code, name = compile_kernel(launch.file, launch.kernel, architecture)
            assert code.startswith(b"\x7fELF")
            assert name.encode() in code
