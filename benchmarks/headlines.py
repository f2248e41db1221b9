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
_NETWORKS = (
    "DeepLabV3 on ResNet-50, batch 2, pixel loss",
    "U-Net, batch 4",
    "U-Net at 96^3, batch 2",
    "MobileNetV2, batch 128",
    "EfficientNet-B0, batch 128",
    "RepVGG-A2, batch 64",
    "ResNet-50, batch 128, NCHW",
)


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


def _networks(results: dict[str, Result]) -> str:
    title, rows = "Captured alike, ms", results["fused_models"].tables[0].rows
    columns = {"trainops": "trainops", "`BatchNorm2d`": "BatchNorm2d", "and compiled": "compiled"}
    shown = [row for row in rows if row["step"] in _NETWORKS]
    return _grid([{title: r["step"], **{n: r.get(c) for n, c in columns.items()}} for r in shown])


def _estimate(results: dict[str, Result]) -> str:
    row: Any = results["scale"].tables[0].rows[0]
    return (
        "Where both captured steps take as long, the host is the limit. A dash was not measured. "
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
    parts = (part(results) for part in (_steps, _networks, _estimate, _losses))
    return "\n\n".join([before + _START, *parts, after])
