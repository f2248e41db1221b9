"""What becomes of a traced graph: fused, it runs as the Python code that fx generates."""

import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from ...runtime import _dynamo_private as dynamo
from ...runtime import _torch_private as private
from .rules._graph import line_of, name_of
from .rules._rewrite import fuse_graph


def compile_graph(module: fx.GraphModule, inputs: list[Any], is_fused: bool) -> Callable[..., Any]:
    for tensor in inputs:
        if isinstance(tensor, Tensor) and type(tensor) not in (Tensor, nn.Parameter):
            raise NotImplementedError(f"it computes with a {type(tensor).__name__}")
    for part in _graphs(module):
        for node in part.graph.nodes:
            if dynamo.is_checkpoint(node):  # which only a compiler would act on
                given = [i for i, x in enumerate(node.args[1:]) if dynamo.CHECKPOINTED in x.meta]
                node.target, node.args = run_checkpoint, (given or [0], *node.args)
            elif dynamo.is_higher_order(node):
                raise NotImplementedError(f"it calls {name_of(node)}")
        fuse_graph(part.graph, is_fused)
        part.recompile()
    return runner(module, module.forward)


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def runner(module: fx.GraphModule, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` runs the graph. After an error the modes are as before, and the line is noted."""
    graphs = _graphs(module)
    switches_modes = any(dynamo.switches_mode(node) for g in graphs for node in g.graph.nodes)
    lines = {
        type(part).forward.__code__.co_filename: {n.name: line_of(n) for n in part.graph.nodes}
        for part in graphs
    }

    def run(*args: Any) -> Any:
        # The graph has calls where the forward had `with`.
        restore = private.saved_modes() if switches_modes else None
        try:
            return forward(*args)
        except BaseException as error:
            if restore is not None:
                restore()
            _note_line(error, lines)
            raise

    return run


def run_checkpoint(given: list[int], graph: Any, *inputs: Any, **options: Any) -> Any:
    """A subgraph takes all that it reads, and a checkpoint refuses an argument that changes."""
    others = {i: None if i in given else x for i, x in enumerate(inputs)}

    def run(*own: Any) -> Any:
        return graph(*(others | dict(zip(given, own, strict=True))).values())

    return checkpoint(run, *(inputs[i] for i in given), **options)


def _note_line(error: BaseException, lines: dict[str, dict[str, str]]) -> None:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        name = (frame.line or "").partition(" ")[0].rstrip(":")
        if line := lines.get(frame.filename, {}).get(name):
            file, _, number = line.rpartition(":")
            place = traceback.format_list([(file, int(number), "forward", None)])[0]
            return error.add_note(f"In the model's code, which ran as a fused graph:\n{place}")
    return None


def fuse_for_inductor(graph: fx.Graph) -> None:
    """It makes kernels of its own for what stands around the layers, and honours checkpoints."""
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(part := getattr(graph.owning_module, node.target, None), fx.GraphModule):
            fuse_for_inductor(part.graph)
            part.recompile()
    fuse_graph(graph)
