"""Times the depthwise kernels with other tiles: `python -m benchmarks.depthwise_tiles`.

Put each table's first tile into trainops/batchnorm/spatial/kernels/_depthwise.py.
"""

import functools
import itertools
from typing import Any

import torch

from benchmarks.jobs import alone, side_by_side
from benchmarks.measure import replayed, wall_times
from benchmarks.table import Table
from trainops.batchnorm.spatial._depthwise import Options
from trainops.batchnorm.spatial._operand import Operand, new_image
from trainops.batchnorm.spatial.kernels import _depthwise
from trainops.batchnorm.spatial.kernels._depthwise import Tile

# (channels, side) at batch 128, by (K, S).
SHAPES = {
    (3, 1): [(32, 112), (144, 56), (192, 28), (576, 14), (960, 7)],
    (3, 2): [(96, 112), (144, 56), (576, 14)],
    (5, 1): [(240, 28), (672, 14), (1152, 7)],
    (5, 2): [(144, 56), (672, 14)],
}


def _step(is_forward: bool, size: int, stride: int, channels: int, side: int) -> Any:
    options, like = (
        Options(stride, (size // 2,) * 2, (1, 1)),
        (torch.bfloat16, torch.device("cuda")),
    )
    x, dx = (new_image((128, channels, side, side), *like).normal_() for _ in range(2))
    y = new_image((128, channels, *options.sides(x, size)), *like).normal_()
    taps = x.new_ones(size, size, channels)
    if is_forward:
        return functools.partial(_depthwise.forward, y, Operand(x), taps, None, options, True)
    return functools.partial(_depthwise.backward, dx, y, Operand(x), taps, options)


def sweep(is_forward: bool, kind: tuple[int, int], lanes: int) -> list[dict[str, Any]]:
    tiles, steps = _depthwise.FORWARD if is_forward else _depthwise.BACKWARD, {}
    launches = {shape: _step(is_forward, *kind, *shape) for shape in SHAPES[kind]}
    for columns, programs in itertools.product((1, 2, 4), (2, 3, 4, 6, 12)):
        tiles[kind] = tile = Tile(columns, lanes, programs)
        steps[tile] = {f"{c} x {s} x {s}": replayed(step, 4) for (c, s), step in launches.items()}
    with alone():
        times = {tile: wall_times(own, 2, 2) for tile, own in steps.items()}
    return [
        {"tile": str(tuple(tile)), "all": 1e6 * sum(own.values()) / 4}
        | {name: 1e6 * time / 4 for name, time in own.items()}
        for tile, own in times.items()
    ]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    cases = list(itertools.product((True, False), SHAPES))
    found = iter(side_by_side([functools.partial(sweep, *c, n) for c in cases for n in (2, 4)]))
    for is_forward, kind in cases:
        rows = sorted([*next(found), *next(found)], key=lambda row: row["all"])
        title = f"{'Forward' if is_forward else 'Backward'} of {kind}: microseconds"
        print(Table(title, "Tiles are (columns, lanes, programs).", rows[:6]))
