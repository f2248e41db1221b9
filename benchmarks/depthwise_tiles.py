"""Times the depthwise kernels with other tiles: `python -m benchmarks.depthwise_tiles`.

Put each table's first tile into trainops/batchnorm/spatial/kernels/_depthwise.py.
"""

import functools
import itertools
from typing import Any

import torch

from benchmarks.jobs import alone, side_by_side
from benchmarks.measure import Step, replayed, wall_times
from benchmarks.table import Table
from trainops.batchnorm.spatial._depthwise import Options
from trainops.batchnorm.spatial._operand import Operand, new_image
from trainops.batchnorm.spatial.kernels import _depthwise
from trainops.batchnorm.spatial.kernels._depthwise import Tile
from trainops.batchnorm.stages._activations import SILU

# (channels, side) at batch 128, by (K, S).
SHAPES = {
    (3, 1): [(32, 112), (144, 56), (576, 14), (960, 7)],
    (3, 2): [(96, 112), (576, 14)],
    (5, 1): [(240, 28), (672, 14), (1152, 7)],
    (5, 2): [(144, 56), (672, 14)],
}
TILES = [Tile(*each) for each in itertools.product((2, 4), (2, 4), (2, 3, 4), (1, 3))]
_REPEATS = 4


def _step(is_forward: bool, size: int, stride: int, channels: int, side: int, defers: bool) -> Step:
    options, like = (
        Options(stride, (size // 2,) * 2, (1, 1)),
        (torch.bfloat16, torch.device("cuda")),
    )
    x, dx = (new_image((128, channels, side, side), *like).normal_() for _ in range(2))
    y = new_image((128, channels, *options.sides(x, size)), *like).normal_()
    taps = x.new_ones(size, size, channels)
    operand = Operand(x, x.new_ones(3, channels).float(), SILU) if defers else Operand(x)
    if is_forward:
        return functools.partial(_depthwise.forward, y, operand, taps, None, options, True)
    return functools.partial(
        _depthwise.backward, dx, torch.empty_like(taps), y, operand, taps, options
    )


def measure(is_forward: bool, kind: tuple[int, int], tiles: list[Tile]) -> list[dict[str, Any]]:
    launches = {
        f"{channels} x {side} x {side}{', SiLU' * defers}": _step(
            is_forward, *kind, channels, side, defers
        )
        for defers in (False, True)
        for channels, side in SHAPES[kind]
    }
    steps = {}
    for tile in tiles:
        (_depthwise.FORWARD if is_forward else _depthwise.BACKWARD)[kind] = tile
        steps[tile] = {name: replayed(step, _REPEATS) for name, step in launches.items()}
    with alone():
        times = {tile: wall_times(own, 2, 2) for tile, own in steps.items()}
    return [
        {"tile": str(tuple(tile)), "all": 1e6 * sum(own.values()) / _REPEATS}
        | {name: 1e6 * time / _REPEATS for name, time in own.items()}
        for tile, own in times.items()
    ]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    cases = list(itertools.product((True, False), SHAPES))
    found = side_by_side([functools.partial(measure, *case, TILES) for case in cases])
    for (is_forward, kind), rows in zip(cases, found, strict=True):
        title = f"{'Forward' if is_forward else 'Backward'} of {kind}: microseconds"
        best = sorted(rows, key=lambda row: row["all"])[:6]
        print(Table(title, f"Tiles are {Tile._fields}.", best))
