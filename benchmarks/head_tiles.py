"""Times the head's Triton products with other tiles: `python -m benchmarks.head_tiles`.

Put each table's first tile into TILES in trainops/head/epilogue/_kernels.py. Where the separate
passes win, change that file's FOLD limits.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from benchmarks.head import FACES, WORDS
from benchmarks.measure import Step, wall_times
from benchmarks.table import Table
from trainops.head._chunks import multiply
from trainops.head._unit_rows import unit_rows, unit_rows_backward
from trainops.head.epilogue import _kernels
from trainops.head.epilogue._kernels import Tile
from trainops.head.epilogue._stages import Product
from trainops.loss._stages import EXP_SUM, PEAK, load_kernels

# The last three leave room for two programs on a multiprocessor, so that one's epilogue runs
# beside the other's product.
TILES = [
    Tile(128, 256, 64, 8, 3),
    Tile(128, 256, 64, 8, 4),
    Tile(256, 128, 64, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 32, 4, 5),
    Tile(64, 256, 32, 4, 4),
]
SPANS = 1, 4


def sweep(
    name: str,
    tiles: list[Tile],
    step: Step,
    others: dict[str, Step],
    error: Callable[[], float],
) -> Table:
    """`error` compares what `step` wrote with torch, and then spoils it for the next tile."""

    def with_tile(tile: Tile) -> Step:
        return lambda: (_kernels.TILES.update({name: tile}), step())

    steps, errors = dict(others), {}
    for tile in tiles:
        try:
            with_tile(tile)()
        except OutOfResources as cause:
            print(f"{name}, {tile}: {cause}")
            continue
        label = f"Tile{tuple(tile)}"
        steps[label], errors[label] = with_tile(tile), error()
    times = sorted(wall_times(steps, 3, 5).items(), key=lambda item: item[1])
    table = Table(f"{name}: milliseconds", "The error is relative; bf16 rounds by 0.002.")
    table.rows = [
        {"Product": each, "Time": 1e3 * s, "Error": errors.get(each)} for each, s in times
    ]
    return table


def _relative(got: Tensor, expected: Tensor) -> float:
    return ((got.float() - expected).norm() / expected.norm()).item()


def forward(name: str, shape: tuple[int, int, int]) -> Table:
    rows, width, classes = shape
    features = torch.randn(rows, width, device="cuda").bfloat16()
    weight = torch.randn(classes, width, device="cuda")
    factors = unit_rows(weight, torch.bfloat16)
    out, statistics = features.new_empty((rows, classes)), weight.new_zeros((rows, 6))
    labels, shift = torch.randint(classes, (rows,), device="cuda"), weight.new_zeros(rows)
    some = torch.arange(0, rows, 127, device="cuda")
    expected = (features[some].float() @ factors.float().T).exp().scatter(1, labels[some, None], 0)

    def run(product: Product) -> None:
        _kernels.add_statistics(product, statistics.zero_(), labels, 0, None, False, shift, out)

    def error() -> float:
        sums = (statistics[:, EXP_SUM] * statistics[:, PEAK].exp())[some]
        found = _relative(out[some], expected) + _relative(sums, expected.sum(1))
        out.fill_(torch.nan)
        return found

    others: dict[str, Step] = {"bare product": lambda: torch.mm(features, factors.T)}
    if name == "normalising":
        tiles, product = TILES, Product(features, torch.empty_like(factors), None, weight)
        others["separate"] = lambda: run(Product(features, unit_rows(weight, factors.dtype), None))
    else:
        tiles = [tile._replace(span=span) for tile in TILES for span in SPANS]
        product = Product(features, factors, None)
    table = sweep(name, tiles, lambda: run(product), others, error)
    best = next(row["Product"] for row in table.rows if row["Error"] is not None)
    _kernels.TILES[name] = next(tile for tile in tiles if f"Tile{tuple(tile)}" == best)
    return table


def backward(shape: tuple[int, int, int]) -> Table:
    rows, width, classes = shape
    features = torch.randn(rows, width, device="cuda").bfloat16()
    gradient = torch.rand(rows, classes, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(classes, width, device="cuda")
    out, expected = torch.empty_like(weight), torch.empty_like(weight)

    def separate() -> None:
        multiply(gradient.T, features, expected)
        unit_rows_backward(expected, weight)

    def error() -> float:
        found = _relative(out, expected)
        out.fill_(torch.nan)
        return found

    def step() -> None:
        _kernels.unit_gradient(gradient, features, weight, out)

    separate()
    others: dict[str, Step] = {"bare product": lambda: gradient.T @ features, "separate": separate}
    return sweep("unit gradient", TILES, step, others, error)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    load_kernels(torch.empty(0, device="cuda"))
    for name, shape in ("narrow", FACES), ("wide", WORDS), ("normalising", FACES):
        print(forward(name, shape), flush=True)
    print(backward(FACES))


if __name__ == "__main__":
    main()
