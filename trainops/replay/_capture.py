"""What one `capture_step` or `capture_module` covers, and what it tells the user."""

import functools
import itertools
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from ..batchnorm import SyncBN
from ..batchnorm._layer import patches
from ..batchnorm.fusion._tracer import CAPTURED, TRACER, Tracer, part_of
from ..head._classifier import ShardedClassifier
from ..runtime import _dynamo_private as dynamo
from ..runtime import _torch_private as private
from ..runtime._groups import has_ranks
from ._gradients import accumulate_last
from ._head import call_head
from ._obstacles import device_of, obstacle
from ._piece import NO_GPU, WARM_UP, Piece
from ._split import FEWEST_OPS, Subgraph, count_ops, fixed_among, split

MOST_GRAPHS = 128
_PATIENCE = 24  # calls without a replay, before the user is told
_NO_GRAPH = "Dynamo found no graph in it"


class CaptureError(RuntimeError):
    """With `strict=True`, a call that should have been replayed is not."""


@dataclass
class CaptureStats:
    """The `.stats` of a captured step or module.

    `graphs` counts the recordings that can be replayed now, and `captures` all that were made.
    `replays` counts the calls in which something was replayed. `reasons` tells why the
    `eager_steps` were not.
    """

    graphs: int = 0
    captures: int = 0
    replays: int = 0
    eager_steps: int = 0
    reasons: dict[str, int] = field(default_factory=Counter)


class Capture:
    def __init__(
        self, name: str, models: Sequence[nn.Module], strict: bool, max_graphs: int
    ) -> None:
        if max_graphs < 1:
            raise ValueError(f"max_graphs must be 1 or more, not {max_graphs}.")
        self.name, self.models, self.strict, self.max_graphs = name, models, strict, max_graphs
        self.is_active: Callable[[], bool] = lambda: self._depth > 0
        self._stats, self._depth, self._reasons = CaptureStats(), 0, list[str]()
        self._warned: set[str] = set()
        self._ddps: weakref.WeakSet[Any] = weakref.WeakSet()
        patches().route_fused_calls()
        roots = {root for model in models for root in _roots(model)}
        found = dict.fromkeys(module for model in models for module in model.modules())
        self.parts = [
            part_of(module) or Part(module) for module in found if _has_graph(module, roots)
        ]
        for part in self.parts:
            part.is_root |= part.module in roots
            part.captures.add(self)

    @property
    def stats(self) -> CaptureStats:
        counts = [piece.count_recordings() for part in self.parts for piece in part.pieces()]
        self._stats.graphs, self._stats.captures = map(sum, zip((0, 0), *counts, strict=True))
        return self._stats

    @contextmanager
    def call(self) -> Iterator[None]:
        """The outermost is counted."""
        if not self._depth:
            self._reasons = []
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth:
            self._count()

    def _count(self) -> None:
        stats, reasons = self._stats, self._reasons
        if "" in reasons:
            stats.replays += 1
            return
        reason = next((r for r in (WARM_UP, NO_GPU, *reasons) if r in reasons), _NO_GRAPH)
        stats.eager_steps += 1
        stats.reasons[reason] += 1
        patience = _PATIENCE + (2 * self.max_graphs if reason == WARM_UP else 0)
        if not stats.replays and stats.eager_steps == patience and reason != NO_GPU:
            cause = "no size of its inputs has come twice" if reason == WARM_UP else reason
            self.complain(f"{cause}. trainops.fusion_report(model) tells more")

    def note(self, reason: str) -> None:
        self._reasons.append(reason)

    def complain(self, reason: str) -> None:
        if self.strict:
            raise CaptureError(f"trainops cannot capture {self.name}: {reason}.")
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"trainops runs {self.name} eagerly: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def prepare_gradients(self) -> None:
        """In the first call, and the first under each DDP. Those are the same on all ranks."""
        if (owner := private.running_ddp() or self) not in self._ddps:
            self._ddps.add(owner)
            for model in filter(_exchanges, self.models):
                accumulate_last(model.parameters())


def capture_always(model: nn.Module) -> Capture:
    """For a trainer that wraps and copies `forward`. The model is captured while this lives."""
    capture = Capture(type(model).__name__, [model], False, MOST_GRAPHS)
    capture.is_active = lambda: True
    return capture


def _roots(model: nn.Module) -> list[nn.Module]:
    if _is_a_wrapper(model):
        return [root for child in model.children() for root in _roots(child)]
    return [model]


def _has_graph(module: nn.Module, roots: set[nn.Module]) -> bool:
    """A single layer is faster as it is."""
    is_large = private.children(module) or TRACER in vars(module) or _is_a_head(module)
    return (module in roots or bool(is_large)) and not _is_a_wrapper(module)


def _is_a_wrapper(module: nn.Module) -> bool:
    """Or a container, which has no forward."""
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    has_forward = type(module).forward is not nn.Module.forward or dynamo.is_compiled(module)
    return is_parallel or not has_forward


def _is_a_head(module: nn.Module) -> bool:
    return type(module) is ShardedClassifier


def _exchanges(model: nn.Module) -> bool:
    return has_ranks() and any(isinstance(m, SyncBN) and m.sync for m in model.modules())


class Part:
    """A module whose graphs are replayed. It is kept outside the module, so no copy has it."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.is_root = module, False
        self.has_own_forward: Callable[[], bool] = bool
        self.captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        is_traced = not (dynamo.is_compiled(module) or _is_a_head(module))
        self.tracer = Tracer() if is_traced else None  # unless it is fused
        self._graphs: dict[Any, tuple[Callable[..., Any], list[Piece]]] = {}
        self._lanes: dict[int, dict[Any, Any]] = defaultdict(dict)  # by a piece's place
        self._ran: list[list[Piece]] = []  # in the last call
        self._active: list[Capture] = []
        key, reference = id(module), weakref.ref(self)
        CAPTURED[key] = reference
        weakref.finalize(self, lambda: CAPTURED.get(key) is reference and CAPTURED.pop(key))
        if dynamo.is_compiled(module):
            dynamo.wrap_compiled_graphs(module, lambda *graph: _compiled(reference, *graph))

    @property
    def max_graphs(self) -> int:
        return max(capture.max_graphs for capture in self._active)

    def is_active(self) -> bool:
        self._active = [capture for capture in self.captures if capture.is_active()]
        return bool(self._active)

    @contextmanager
    def call(self) -> Iterator[None]:
        self._ran = []
        with ExitStack() as stack:
            for capture in self._active:
                capture.prepare_gradients()
                stack.enter_context(capture.call())
            yield
            if (tracer := vars(self.module).get(TRACER, self.tracer)) and tracer.bypass:
                self.note(tracer.bypass)

    def note(self, reason: str, is_a_fault: bool = False) -> None:
        for capture in self._active:
            capture.complain(reason) if is_a_fault else capture.note(reason)

    def replayer(self, graph: fx.GraphModule, is_whole: bool) -> Callable[..., Any]:
        if graph not in self._graphs:
            pieces: list[Piece] = []
            places = itertools.count()

            def make(subgraph: Subgraph) -> Piece:
                if _is_sharded(self.module):
                    subgraph = subgraph._replace(obstacle="FSDP moves its parameters")
                lanes = {} if subgraph.obstacle else self._lanes[next(places)]
                pieces.append(Piece(subgraph, lanes, self))
                return pieces[-1]

            fewest_ops = 1 if self.is_root and is_whole else FEWEST_OPS
            models = [model for capture in self._active for model in capture.models]
            at_buckets = has_ranks() and self.module.training and not any(map(_exchanges, models))
            self._graphs[graph] = split(graph, make, fewest_ops, at_buckets), pieces
        run, pieces = self._graphs[graph]
        self._ran.append(pieces)
        return run

    def run_whole(self, key: Any, subgraph: Subgraph, inputs: Sequence[Any]) -> Any:
        """For a graph that is not ours to cut."""
        if key not in self._graphs:
            if len(self._graphs) >= MOST_GRAPHS:  # as when a head's margin has a schedule
                del self._graphs[next(iter(self._graphs))]
            piece = Piece(subgraph, self._lanes[0], self)
            self._graphs[key] = piece, [piece]
        run, pieces = self._graphs[key]
        self._ran.append(pieces)
        return run(*inputs)

    def stand_in_for(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        is_own = getattr(forward, "__func__", None) is ShardedClassifier.forward
        if is_own and type(self.module) is ShardedClassifier and not private.is_intercepted():
            return functools.partial(call_head, self.run_whole, self.module)
        return forward

    def pieces(self) -> list[Piece]:
        return [piece for _, pieces in self._graphs.values() for piece in pieces]

    def describe(self) -> list[str]:
        """Its last call."""
        lines = [piece.describe() for pieces in self._ran for piece in pieces]
        tracer = vars(self.module).get(TRACER, self.tracer)
        return [f"eager, since {tracer.bypass}"] if tracer and tracer.bypass else lines


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "unshard") or any(map(private.is_flattened_by_fsdp, module.parameters()))


def _compiled(reference: Any, graph: fx.GraphModule, compile_it: Any) -> Callable[..., Any]:
    """A graph of the user's own compiler is one piece."""
    nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
    device = device_of(graph.graph)
    cause = next(filter(None, (obstacle(node, device) for node in nodes)), "")
    ops, fixed = count_ops(nodes), fixed_among(graph.graph.find_nodes(op="placeholder"))
    subgraph = Subgraph(compiled := compile_it(), ops, cause, fixed)

    def run(*inputs: Any) -> Any:
        part = reference()
        if part is None or dynamo.is_tracing() or not part.is_active():
            return compiled(*inputs)
        return part.run_whole(compiled, subgraph, inputs)

    return run
