"""One pass over the data, of which a fixed amount is kept for each activation."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._marks import layer_name
from ..graph._nodes import node_like, op_type, readers
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..passes.quantise._layers import has_plain_weights
from ..runtimes._onnxruntime import run_session, session_of, with_outputs

_KEPT_VALUES, _LEAST_ROWS = 2**19, 1024
_LARGEST_KEPT = 8
_RARITY = 512
_LIGHT_TAIL = 0.1  # the index that values with no such tail seem to have
_HEAVIEST_TAIL, _MOST_HEADROOM = 0.9, 4


@dataclass
class Seen:
    """An activation as rows of channels. All but `rows` is exact, for each channel."""

    rows: np.ndarray  # drawn evenly from all samples
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    shape: tuple[int, ...]
    count: int  # of values in a channel
    spread: np.ndarray  # from the largest sample down to the eighth, as a share of the largest
    headroom: float  # how much further than any seen so far an unseen sample may reach
    smoothness: float  # the correlation of neighbouring pixels
    least: np.ndarray  # below it, the readers no longer tell values apart
    most: np.ndarray
    axis: int  # of the channels
    size: int  # of one sample
    sensitivity: np.ndarray  # the outputs' variance that is lost to noise of variance 1

    @property
    def reach(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def likely_reach(self) -> np.ndarray:
        """With room for unseen samples. A channel that was all but silent may be a usual one.

        The heavier the tails, the likelier it is that a small channel was small by chance.
        """
        reach = self.reach.astype(np.float64) * (1 + self.spread)
        is_rare = self.spread == 1
        usual = np.median(reach[~is_rare]) if not is_rare.all() else reach.max()
        chance = np.where(is_rare, 1, np.median(self.spread))
        return np.maximum(reach, usual**chance * reach ** (1 - chance))

    def divided(self, factors: np.ndarray) -> "Seen":
        changed = self._changed(lambda x: x / factors.astype(np.float32))
        return replace(changed, sensitivity=self.sensitivity * factors**2)

    def shifted(self, shift: np.ndarray) -> "Seen":
        return self._changed(lambda x: x - shift.astype(np.float32))

    def clipped(self, least: float | np.ndarray, most: float) -> "Seen":
        ends = np.asarray(least, np.float32), np.float32(most)
        return self._changed(lambda x: x.clip(*ends))

    def _changed(self, change: Callable[[np.ndarray], np.ndarray]) -> "Seen":
        rows, low, high, mean = map(change, (self.rows, self.low, self.high, self.mean))
        least, most = change(self.least), change(self.most)
        return replace(self, rows=rows, low=low, high=high, mean=mean, least=least, most=most)


def observe(model: ir.Model, values: Iterable[ir.Value], samples: Samples) -> dict[ir.Value, Seen]:
    named = {value.name or "": value for value in values}
    session = session_of(with_outputs(model, list(named)), optimised=False)
    tallies = {name: _Tally(value, len(samples)) for name, value in named.items()}
    count = 0
    with step(f"Calibrating on {len(samples):,} samples") as done:
        for batch in samples.batches():
            for name, array in run_session(session, as_feeds(batch.inputs)).items():
                tallies[name].add(torch.from_numpy(array), batch.samples)
            done((count := count + batch.samples) / len(samples))
    return {named[name]: tally.result() for name, tally in tallies.items() if tally.count}


def multiply_adds(model: ir.Model, nodes: list[ir.Node], samples: Samples) -> list[float]:
    """Of each product, for one sample."""
    probe, batch = model.clone(), next(samples.split(2)[0].batches())
    twins = dict(zip(model.graph, probe.graph, strict=True))
    probe.graph.outputs.clear()
    for node in (twins[node] for node in nodes):
        for value in filter(None, (*node.inputs[:2], node.outputs[0])):
            shape = node_like(value, "Shape", [value], dtype=ir.DataType.INT64)
            shape.name = shape.outputs[0].name = f"trainops.shape{len(probe.graph.outputs)}"
            shape.outputs[0].shape = None
            probe.graph.append(shape)
            probe.graph.outputs.append(shape.outputs[0])
    shapes = list(run_session(session_of(probe, optimised=False), as_feeds(batch.inputs)).values())
    counts = []
    for node, x, weight, y in zip(nodes, shapes[::3], shapes[1::3], shapes[2::3], strict=True):
        depth = math.prod(weight[1:].tolist()) if "Conv" in node.op_type else int(x[-1])
        counts.append(depth * math.prod((x if node.op_type == "ConvTranspose" else y).tolist()))
    return [count / len(np.atleast_1d(next(iter(batch.inputs.values())))) for count in counts]


def _smoothness(x: torch.Tensor) -> float:
    if x.ndim < 3 or x.shape[-1] < 2:
        return 0.0
    centred = x[:4] - x[:4].mean([0, *range(2, x.ndim)], keepdim=True)
    found = (centred[..., 1:] * centred[..., :-1]).mean() / centred.square().mean()
    return float(found.nan_to_num(0).clamp(0, 0.95))


def _headroom(largest: torch.Tensor, samples: int) -> float:
    """Follows the tail of the samples' largest values out to that of one in `_RARITY`.

    In a power law of index t, the k-th largest lies exp(t / k) above the next (Hill's estimate),
    and m times the samples reach m^t times as far. Late layers have indices above 0.5. The very
    largest is left out, since one outlier makes no tail.
    """
    if len(largest) < 3:
        return 1.0
    gaps = -largest[1:].log().diff(dim=0) * torch.arange(2, len(largest))[:, None]
    index = float(gaps.mean(0).nan_to_num(_HEAVIEST_TAIL).median().clamp(max=_HEAVIEST_TAIL))
    return min(max(_RARITY / samples, 1) ** max(index - _LIGHT_TAIL, 0), _MOST_HEADROOM)


class _Tally:
    low: torch.Tensor
    high: torch.Tensor
    total: torch.Tensor
    largest: torch.Tensor

    def __init__(self, value: ir.Value, samples: int) -> None:
        self.value, self.samples, self.count = value, samples, 0
        weighted = (node for node, _ in readers(value) if has_plain_weights(node))
        kinds = {op_type(node) for node in weighted}
        self.axis = -1 if "MatMul" in kinds and not kinds & {"Conv", "ConvTranspose"} else 1
        self.generator = torch.Generator().manual_seed(0)
        self.rows: list[torch.Tensor] = []

    def add(self, x: torch.Tensor, samples: int) -> None:
        if not x.numel():
            return
        shape, x = tuple(x.shape), torch.atleast_2d(x)
        batch = len(x)
        if not self.count:
            self.smoothness = _smoothness(x) if self.axis == 1 else 0.0
        if self.axis == 1 and not self._has_fixed_channels():
            x = x.reshape(-1, 1)
        x = x.reshape(-1, x.shape[-1], 1) if self.axis == -1 else x.reshape(*x.shape[:2], -1)
        lows, highs, total = x.amin(2), x.amax(2), x.sum(2).double().sum(0)
        low, high = lows.amin(0), highs.amax(0)
        largest = highs.maximum(-lows).view(batch, -1, x.shape[1]).amax(1)
        if not total.isfinite().all():
            place = layer_name(producer) if (producer := self.value.producer()) else self.value.name
            raise ExportError(f"{place} is not finite on this data, so it has no range.")
        if self.count:
            low, high, total = low.minimum(self.low), high.maximum(self.high), total + self.total
            largest = torch.cat([largest, self.largest])
        self.largest = largest.topk(min(len(largest), _LARGEST_KEPT), dim=0).values
        self.low, self.high, self.total, self.shape = low, high, total, shape
        places = len(x) * x.shape[2]
        self.count += places
        wanted = math.ceil(max(_KEPT_VALUES // x.shape[1], _LEAST_ROWS) * samples / self.samples)
        drawn = torch.randint(places, (wanted,), generator=self.generator)
        drawn = torch.arange(places) if places <= wanted else drawn
        self.rows.append(x[drawn // x.shape[2], :, drawn % x.shape[2]])

    def result(self) -> Seen:
        rows, mean = torch.cat(self.rows), (self.total / self.count).float()
        self.rows.clear()
        spread = 1 - (self.largest[-1] / self.largest[0]).nan_to_num(0)
        low, high = self.low.numpy(), self.high.numpy()
        return Seen(
            rows.numpy(),
            low,
            high,
            mean.numpy(),
            self.shape,
            self.count,
            spread.numpy(),
            _headroom(self.largest, self.samples),
            self.smoothness,
            np.full_like(low, -np.inf),
            np.full_like(low, np.inf),
            self.axis,
            self.count * len(low) // self.samples,
            np.zeros(len(low)),
        )

    def _has_fixed_channels(self) -> bool:
        """A conv's input always has. The second axis of a sum may be a dynamic length."""
        shape = self.value.shape
        is_read = any(
            op_type(n) in ("Conv", "ConvTranspose", "Gemm") for n, _ in readers(self.value)
        )
        return is_read or (shape is not None and len(shape) > 1 and shape.is_static(1))
