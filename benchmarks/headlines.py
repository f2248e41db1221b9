"""The README's figures, from the stored results."""

from typing import Any

from .table import Result, Table

_START, _END = "<!-- figures: make docs -->", "<!-- end of figures -->"
# For each column, its name in `models` and in `trainers`.
_STEPS = {
    "trainops, captured": ("trainops, capture_step", "trainops"),
    "`BatchNorm2d`, captured": ("BatchNorm2d, capture_step", "BatchNorm2d, captured"),
    "`BatchNorm2d`, eager": ("BatchNorm2d, eager", "BatchNorm2d, eager"),
    "`SyncBatchNorm`, eager": ("torch sync, eager", ""),
}


def _grid(rows: list[dict[str, Any]]) -> str:
    return Table("", "", rows).grid()


def _steps(results: dict[str, Result]) -> str:
    title = f"A training step on an {results['models'].machine['gpu']}, ms"
    return _grid(
        [
            {title: row["step"], **{name: row.get(own[index]) for name, own in _STEPS.items()}}
            for index, part in enumerate(("models", "trainers"))
            for row in results[part].tables[0].rows
        ]
    )


def _on_the_gpu(results: dict[str, Result]) -> str:
    title, rows = "The GPU's own time in those captured steps, ms", results["models"].tables[0].rows
    columns = {"trainops": "GPU time", "`BatchNorm2d`": "BatchNorm2d's GPU time"}
    return _grid([{title: r["step"], **{n: r[own] for n, own in columns.items()}} for r in rows])


def _estimate(results: dict[str, Result]) -> str:
    row: Any = results["scale"].tables[0].rows[0]
    return (
        "A step that takes longer than that is bound by the host. A dash was not measured. "
        "`BatchNorm2d` does not synchronise. All these figures are from one GPU. On "
        f"{row['GPUs']}, the exchanges are [estimated](docs/benchmarks.md#scale) to add "
        f"{row['peer memory']:.1f} ms to ResNet-50's step through peer memory, or "
        f"{row['NCCL over all']:.1f} ms through NCCL."
    )


def _losses(results: dict[str, Result]) -> str:
    title = f"Forward and backward on an {results['head'].machine['gpu']}, ms"
    loss: Any = results["loss"].tables[0].rows[2]
    head: Any = results["head"].tables[-1].rows[0]
    ways = "trainops", "compiled", "eager"
    return _grid(
        [
            {title: f"Cross-entropy, {loss['Rows x classes']}", **{w: loss[w] / 1e3 for w in ways}},
            {title: "ArcFace head, 1,000,000 classes", **{way: head[way] for way in ways}},
        ]
    )


def with_headlines(readme: str, results: dict[str, Result]) -> str:
    before, after = readme[: readme.index(_START)], readme[readme.index(_END) :]
    parts = (part(results) for part in (_steps, _on_the_gpu, _estimate, _losses))
    return "\n\n".join([before + _START, *parts, after])
