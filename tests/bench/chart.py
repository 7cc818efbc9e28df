"""Draws the comparison of trainers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure


@dataclass
class Standing:
    trainer: str
    tokens_per_s: float
    peak_rss_mib: float


def draw(path: Path, standings: Mapping[str, Sequence[Standing]]) -> None:
    """A row of speed and memory for each kind of work. The bars of shardwise stand out."""
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwise", "font.size": 9})
    figure = Figure(figsize=(9, 1.9 * len(standings)), layout="constrained")
    for pair, (work, rows) in zip(figure.subplots(len(standings), 2, squeeze=False), standings.items(), strict=True):
        columns = {
            "tokens a second": [row.tokens_per_s for row in rows],
            "peak RSS of a rank, MiB": [row.peak_rss_mib for row in rows],
        }
        for axes, (title, values) in zip(pair, columns.items(), strict=True):
            colours = ["#1f6fb2" if row.trainer.startswith("shardwise") else "#b4b9c0" for row in rows]
            bars = axes.barh([row.trainer for row in rows], values, color=colours)
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set_title(f"{work}: {title}", loc="left", fontsize=9, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.15 * max(values)))
            axes.invert_yaxis()
            axes.tick_params(left=False, labelleft=axes is pair[0])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
