"""The README's chart of step times."""

import io
import textwrap

import matplotlib
from matplotlib.figure import Figure

from .table import Table

_BARS = {
    "torch sync, eager": ("nn.SyncBatchNorm, eager", "#c9ced6"),
    "BatchNorm2d, eager": ("nn.BatchNorm2d (not synchronised), eager", "#7d8794"),
    "BatchNorm2d, capture_step": ("nn.BatchNorm2d (not synchronised), capture_step", "#8fc9b8"),
    "trainops, capture_step": ("trainops.SyncBN, capture_step", "#1a7f64"),
}


def draw(steps: Table, machine: dict[str, str]) -> str:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes, places = figure.subplots(), range(len(steps.rows))
    for slot, (column, (label, colour)) in enumerate(_BARS.items()):
        times = [float(row[column] or 0) for row in steps.rows]
        positions = [place + 0.21 * (slot - 1.5) for place in places]
        bars = axes.barh(positions, times, 0.19, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.set_yticks(places, [textwrap.fill(str(row["step"]), 26) for row in steps.rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Step with DDP and SGD, ms ({machine['gpu']}, {machine['ranks']})")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "trainops", "svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
