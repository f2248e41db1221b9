"""The page of figures: the tables that a user decides by. The others are for tuning."""

from dataclasses import replace
from typing import Any

from .table import Result, Table

_ALL: tuple[str, ...] = ()
_CAPTURED = "trainops, capture_step", "BatchNorm2d, capture_step"
# For each benchmark, its tables on the page by their index, and their columns after the first.
_SHOWN: dict[str, dict[int, tuple[str, ...]]] = {
    "models": {
        0: (*_CAPTURED, "trainops, eager", "BatchNorm2d, eager", "torch sync, eager", "GPU time")
    },
    "trainers": {0: _ALL},
    "fused_models": {0: ("trainops", "BatchNorm2d", "compiled")},
    "scale": {0: ("peer memory", "NCCL over all")},
    "loss": {0: ("Floor", "trainops", "eager", "compiled", "Liger")},
    "pixels": {0: ("trainops", "with counts", "hardest quarter", "eager", "compiled")},
    "head": {1: ("Floor", "trainops", "trainops, 256 MiB", "compiled", "eager", "Cut CE", "Liger")},
    "pipeline_speed": {0: _ALL},
    "int8": {0: ("Target", "By", "Lost", "Speed-up", "INT8 share"), 2: _ALL},
}
_MACHINE = "gpu", "ranks", "cpu", "trainops", "torch", "onnxruntime", "date"
_INTRODUCTION = """# Benchmarks

`python -m benchmarks [NAME]` measures every part, or one, and writes this page. With `--show`, it
prints the stored [results](results), which have more tables, columns and versions. The top of
each file in `benchmarks/` names the packages and data that it needs.

Peers ran on the same machine in the same run, so compare ratios. A dash was not measured, and a
part that names no version of trainops is from 0.1.0.

**With one rank, these figures hold no exchange between GPUs.** [`scale`](#scale) estimates that
cost. To measure it, run `torchrun --nproc-per-node 8 -m benchmarks --output my-results`.

**Steps that the CPU bounds depend on the host**, and hosts differ by a factor of two or more. That
holds for eager steps, and for captured ones that take longer than their GPU time. On a slow host,
those can lose to compiled `BatchNorm2d`.
"""


def section(name: str, result: Result) -> str:
    machine = ", ".join(result.machine.values())
    return "\n".join([f"## `{name}`\n\n{machine}.\n", *(f"#{table}" for table in result.tables)])


def page(results: dict[str, Result]) -> str:
    parts, others = [_INTRODUCTION], []
    for name, (machine, tables) in results.items():
        if name in _SHOWN:
            shown = [_with_columns(tables[index], own) for index, own in _SHOWN[name].items()]
            shown = list(map(_layouts_side_by_side, shown)) if name == "fused_models" else shown
            brief = {key: machine[key] for key in _MACHINE if key in machine}
            parts.append(section(name, Result(brief, shown)))
        else:
            titles = dict.fromkeys(table.title.partition(":")[0] for table in tables)
            others.append(f"- [`{name}`](results/{name}.json): {'; '.join(titles)}\n")
    text = "\n".join(parts + [f"## Further results\n\n{''.join(others)}"] * bool(others))
    for name in results.keys() - _SHOWN.keys():
        text = text.replace(f"](#{name})", f"](results/{name}.json)")
    return text


def _layouts_side_by_side(table: Table) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    for row in table.rows:
        before, layout, after = str(row["step"]).partition(", NCHW")
        own = rows.setdefault(before + after, {"step": before + after})
        own |= {key + layout: value for key, value in row.items() if key != "step"}
    return replace(table, rows=list(rows.values()))


def _with_columns(table: Table, columns: tuple[str, ...]) -> Table:
    rows = [{key: row.get(key) for key in (next(iter(row)), *columns)} for row in table.rows]
    return replace(table, rows=rows) if columns else table
