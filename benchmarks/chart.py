"""The README's chart of eager step times."""

import io

import matplotlib
from matplotlib.figure import Figure

from .table import Table

_BARS = {
    "torch sync": ("nn.SyncBatchNorm", "#c9ced6"),
    "BatchNorm2d": ("nn.BatchNorm2d, not synchronised", "#7d8794"),
    "trainops": ("trainops, synchronised", "#1a7f64"),
}


def draw(steps: Table, machine: dict[str, str]) -> str:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, places = figure.subplots(), range(len(steps.rows))
    for slot, (column, (label, colour)) in enumerate(_BARS.items()):
        times = [float(row[column] or 0) for row in steps.rows]
        positions = [place + 0.27 * (slot - 1) for place in places]
        bars = axes.barh(positions, times, 0.25, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.set_yticks(places, [str(row["step"]) for row in steps.rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Forward and backward, ms ({machine['gpu']}, {machine['ranks']})")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "trainops", "svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
