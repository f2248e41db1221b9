"""Streams, graph capture and contexts."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.trt_plugins.support import assert_rounds_from, batch_norm64, runs_plugins, statistics
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins._batch_norm import BatchNorm
from trt_plugins._cross_entropy import CrossEntropy
from trt_plugins._probe import ParityProbe

pytestmark = runs_plugins


def chain(rows=64):
    """An input, a function that runs all three plugins on it, and a check of that one's result."""
    x, trained = torch.zeros(rows, 1000, device="cuda"), statistics(1000)
    labels, ones = torch.randint(1000, (rows,), device="cuda"), torch.ones_like(x)
    norm, probe, loss = map(StandalonePlugin, (BatchNorm(), ParityProbe(), CrossEntropy()))

    def run():
        y, figures = probe(norm(x, *trained)[0], ones)
        # The clones are consumers on the caller's stream.
        return loss(y, labels)[0].clone(), figures.clone()

    def check(losses, figures):
        y = batch_norm64(x, *trained)
        assert_rounds_from(losses, torch.nn.functional.cross_entropy(y, labels, reduction="none"))
        assert_rounds_from(figures[0], (y - 1).abs().max())

    return x, run, check


@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_ordered_between_a_slow_producer_and_a_consumer(make_stream):
    with torch.cuda.stream(make_stream()):
        x, run, check = chain(rows=50_000)
        x.normal_()
        check(*run())  # Loading a kernel may wait for the GPU, which would hide a race.
        torch.cuda._sleep(1_000_000_000)
        x.normal_()
        results = run()
        assert not torch.cuda.current_stream().query(), "enqueue waited for the GPU"
        check(*results)


def test_a_captured_graph_follows_its_input_on_every_replay():
    x, run, check = chain()
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for _ in range(3):
        x.normal_()
        graph.replay()
        check(*results)


def test_a_capture_does_not_swallow_another_stream():
    (x, run, check), (_, captured, _) = chain(), chain()
    x.normal_()
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        captured()
        with torch.cuda.stream(other):
            results = run()
    other.synchronize()
    check(*results)


def test_threads_on_their_own_streams():
    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, run, check = chain()
            for _ in range(20):
                x.normal_()
                check(*run())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


# A deployment, on pycuda's memory and TensorRT's registry. It prints (7 - 1) / 2 * 3 + 4.
DEPLOYMENT = """
import sys, threading
import numpy as np, pycuda.driver as cuda, trt_plugins

def with_torch():
    import torch
    assert torch.ones(4, device="cuda").sum().item() == 4

def serve():
    trt_plugins.register()
    trt = trt_plugins._registry.find_tensorrt()
    creator = trt.get_plugin_registry().get_creator("TrainopsBatchNorm", "1", "")
    plugin = creator.create_plugin("bn", trt.PluginFieldCollection(), trt.TensorRTPhase.RUNTIME)
    described = [trt.PluginTensorDesc() for _ in range(5)]
    for description, shape in zip(described, [[1, 1]] + [[1]] * 4):
        description.dims, description.type = trt.Dims(shape), trt.float32
    cuda.init()
    context = cuda.Device(0).retain_primary_context()
    context.push()
    memory = cuda.to_device(np.float32([7, 3, 4, 1, 4, 0]))
    context.pop()
    pointers = [int(memory) + 4 * i for i in range(6)]
    plugin.enqueue(described, described[:1], pointers[:5], pointers[5:], 0, 0)
    context.push()
    print(round(cuda.from_device(pointers[5], 1, np.float32).item(), 3))
    memory.free()
    context.pop()

def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
"""


def deploy(steps):
    command = [sys.executable, "-c", DEPLOYMENT + steps]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "steps",
    [
        "serve(); serve(); assert 'torch' not in sys.modules",
        "serve(); with_torch(); serve()",
        "with_torch(); serve(); with_torch(); serve()",
        "in_thread(serve); with_torch(); in_thread(serve)",
        "import pycuda.autoprimaryctx; serve(); serve()",
    ],
)
def test_any_order_of_starting_gives_the_same_result_and_a_clean_exit(steps):
    done = deploy(steps)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["13.0"] * 2, "", 0)


def test_a_context_of_pycudas_own_is_refused():
    assert "pycuda.autoprimaryctx" in deploy("import pycuda.autoinit; serve()").stderr
