"""Times the head's Triton product with other tiles: `python -m benchmarks.head_tiles`.

Put each table's first tile into TILES in trainops/head/epilogue/_kernels.py.
"""

import functools

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.head import FACES, WORDS
from benchmarks.measure import Step, wall_times
from benchmarks.table import Table
from trainops.head.epilogue import _kernels
from trainops.head.epilogue._kernels import Tile
from trainops.head.epilogue._stages import Product

TILES = [Tile(128, 256, 64, 8, 3), Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 4)]


def sweep(name: str, shape: tuple[int, int, int]) -> Table:
    rows, width, classes = shape
    features = torch.randn(rows, width, device="cuda").bfloat16()
    factors = torch.randn(classes, width, device="cuda").mul_(width**-0.5).bfloat16()
    out, statistics = features.new_empty((rows, classes)), torch.zeros(rows, 6, device="cuda")
    labels, shift = torch.randint(classes, (rows,), device="cuda"), statistics.new_zeros(rows)

    def run(tile: Tile) -> None:
        _kernels.TILES[name] = tile
        product = Product(features, factors, None)
        _kernels.add_statistics(product, statistics, labels, 0, None, False, shift, out)

    steps: dict[str, Step] = {"bare product": lambda: torch.mm(features, factors.T, out=out)}
    for tile in TILES:
        try:
            run(tile)
        except OutOfResources as cause:
            print(f"{name}, {tile}: {cause}")
        else:
            steps[f"Tile{tuple(tile)}"] = functools.partial(run, tile)
    table = Table(f"{name}: milliseconds", "{} rows x {} features x {:,} classes.".format(*shape))
    times = sorted(wall_times(steps, 5, 10).items(), key=lambda item: item[1])
    table.rows = [{"Product": each, "Time": 1e3 * seconds} for each, seconds in times]
    return table


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    print(sweep("narrow", FACES), sweep("wide", WORDS), sep="\n")
