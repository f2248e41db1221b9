"""Folding beside torch.onnx.export with onnxslim, on the CPU: `python -m benchmarks.folding`."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxslim
import timm
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper

import trainops_export
from benchmarks.table import Table

MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "resnet18": torchvision.models.resnet18,
    "mobilenet_v3_small": torchvision.models.mobilenet_v3_small,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "densenet121": torchvision.models.densenet121,
    **{
        name: partial(timm.create_model, name)
        for name in ("resnetv2_50d", "levit_128s", "repvgg_a0", "mobileone_s0", "fastvit_t8")
    },
}
ROUNDS = 60


def with_statistics(model: torch.nn.Module) -> torch.nn.Module:
    """Fresh statistics would make any fold look right, and let tools drop zero biases."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.2)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model.eval()


def seconds(job: Callable[[], object]) -> float:
    """Processor time, which other programs disturb less than they do the wall clock."""
    start = time.process_time()
    job()
    return time.process_time() - start


def export_with_peer(model: torch.nn.Module, x: torch.Tensor, path: Path) -> None:
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False)
    assert program is not None
    onnx.save(onnxslim.slim(program.model_proto), path)


def latencies(paths: list[Path]) -> list[float]:
    """Median milliseconds at batch 1. The files take turns, so that drift hits them alike."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    x = torch.randn(1, 3, 224, 224).numpy()
    runs = []
    for path in paths:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        runs.append(partial(session.run, None, {session.get_inputs()[0].name: x}))
    rounds = [[seconds(run) for run in runs] for _ in range(3 + ROUNDS)][3:]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def operators(path: Path) -> Counter[str]:
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def compare_models(folder: Path) -> list[Table]:
    graphs = Table(
        "Folding: nodes left in the ONNX graph",
        "The peer is `torch.onnx.export` followed by onnxslim. Both files have a dynamic batch. "
        "Weights are random, with statistics from one batch. The error is that of trainops' file "
        "against PyTorch in float64, over the largest output.",
    )
    times = Table(
        "Folding: ONNX Runtime latency in milliseconds, and export time in seconds",
        f"Processor time on one CPU thread. Latency is the median of {ROUNDS} interleaved runs at "
        "1x3x224x224 in fp32, with all of ONNX Runtime's own optimisations. Export time is one "
        "run, with verification (which the peer does not do) shown apart.",
    )
    ours, peers, x = folder / "ours.onnx", folder / "peers.onnx", torch.randn(2, 3, 224, 224)
    export_with_peer(torch.nn.Conv2d(3, 3, 1).eval(), x, peers)  # neither pays for the imports
    trainops_export.export(torch.nn.Conv2d(3, 3, 1), x, ours)
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = with_statistics(build())
        peer_time = seconds(partial(export_with_peer, model, x, peers))
        our_time = seconds(partial(trainops_export.export, model, x, ours, check=False))
        start = time.process_time()
        parity = trainops_export.assert_parity(model, ours, x[:1])
        verify_time = time.process_time() - start
        peer_left, our_left = operators(peers), operators(ours)
        graphs.rows.append(
            {
                "Model": name,
                "Batch norms": sum(hasattr(module, "running_var") for module in model.modules()),
                "Left by the peer": peer_left["BatchNormalization"],
                "Left by trainops": our_left["BatchNormalization"],
                "Convs, peer": peer_left["Conv"],
                "Convs, trainops": our_left["Conv"],
                "Error": parity.outputs[0].error,
            }
        )
        peer_latency, our_latency = latencies([peers, ours])
        times.rows.append(
            {
                "Model": name,
                "Latency, peer": peer_latency,
                "Latency, trainops": our_latency,
                "Speed-up": peer_latency / our_latency,
                "Export, peer": peer_time,
                "Export, trainops": our_time,
                "Verification": verify_time,
            }
        )
    return [graphs, times]


def repeated_blocks(count: int) -> onnx.ModelProto:
    """Blocks of two convs and a bare batch norm in parallel: eight nodes each."""
    random, weights = np.random.default_rng(0), []
    nodes: list[onnx.NodeProto] = []

    def add(op: str, inputs: list[str], shapes: list[tuple[int, ...]], pad: int = 0) -> str:
        name = f"node{len(nodes)}"
        for index, shape in enumerate(shapes):
            array = random.uniform(0.5, 1, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(array, f"{name}_{index}"))
        inputs = inputs + [f"{name}_{index}" for index in range(len(shapes))]
        nodes.append(helper.make_node(op, inputs, [name], name, pads=[pad] * 4 if pad else None))
        return name

    y = "x"
    for _ in range(count):
        sources = add("Conv", [y], [(8, 8, 3, 3)], pad=1), add("Conv", [y], [(8, 8, 1, 1)]), y
        a, b, c = (add("BatchNormalization", [source], [(8,)] * 4) for source in sources)
        y = add("Relu", [add("Add", [add("Add", [a, b], []), c], [])], [])
    x, y_info = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 8, 4, 4]) for n in ("x", y)
    )
    graph = helper.make_graph(nodes, "blocks", [x], [y_info], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def scaling(folder: Path) -> Table:
    table = Table(
        "Folding: time against the size of the graph",
        "Processor time of `fold(check=False)`, file to file, on a chain of RepVGG blocks.",
    )
    for count in 125, 500, 2000:
        model = repeated_blocks(count)
        onnx.save(model, path := folder / "blocks.onnx")
        elapsed, nodes = seconds(partial(trainops_export.fold, path, path, check=False)), 8 * count
        table.rows.append(
            {"Nodes": nodes, "Seconds": elapsed, "Microseconds a node": 1e6 * elapsed / nodes}
        )
    return table


def run() -> list[Table]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return [*compare_models(Path(folder)), scaling(Path(folder))]
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    print(*run(), sep="\n")
