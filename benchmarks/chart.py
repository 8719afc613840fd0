"""The manual's chart: each peer's speed on each whole job."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.job import tables

# The background is the page's, so each colour must stand out from both white and black.
_INK, _PEER = "#777777", "#9a9a9a"
_OURS = {"padded": "#8fbfe0", "unpadded": "#5fa7dc", "normswap": "#2f8fd8"}
_STYLE = {
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",
    "svg.hashsalt": "normswap",
    "text.color": _INK,
    "ytick.labelcolor": _INK,
}


def draw(rows: Sequence[tables.Row], card: str, path: Path) -> None:
    """A panel for each job, all on one scale."""
    jobs = tables.by_job(rows)
    fastest = max(1, *[_ratio(peers, peer) for peers in jobs.values() for peer in peers])
    lines, tallest = (len(jobs) + 1) // 2, max(map(len, jobs.values()))
    with matplotlib.rc_context(_STYLE):
        size = (8.5, 0.5 + lines * (0.45 + 0.25 * tallest))
        figure = Figure(size, layout=ConstrainedLayoutEngine(w_pad=0.12))
        figure.suptitle(f"Speed as a multiple of stock's, in wall time, on an {card}")
        for place, (job, peers) in enumerate(jobs.items(), 1):
            axes = figure.add_subplot(lines, 2, place, frame_on=False)
            bars = axes.barh(
                list(peers),
                [_ratio(peers, peer) for peer in peers],
                height=0.72,
                color=[_OURS.get(peer, _PEER) for peer in peers],
            )
            axes.bar_label(bars, [_label(peers, peer) for peer in peers], padding=4)
            axes.set(xlim=(0, 1.22 * fastest), ylim=(tallest - 0.5, -0.5), xticks=[])
            axes.set_title(job, loc="left", size=11, weight="bold")
            axes.tick_params(left=False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _ratio(peers: tables.Peers, peer: str) -> float:
    speed = tables.speed(peers, peer)
    return speed.ratio if speed else 0


def _label(peers: tables.Peers, peer: str) -> str:
    if speed := tables.speed(peers, peer):
        return f"{speed.ratio:.2f}{tables.caveat(peers, peer)}"
    return "stock did not run" if "milliseconds" in peers[peer] else tables.FAILED
