"""The figure of a search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench._pruning.schedules import Schedule, cut_steps, sparsities_at
from workbench._views.figures import PERCENT, Figure, new_figure
from workbench._views.palette import NEUTRAL_COLOR, SERIES_COLORS
from workbench._views.study_figures import draw_side_by_side, name_y_axis

_ORIGINAL, _BEST = SERIES_COLORS[:2]


def plot_search(
    table: pd.DataFrame,
    schedules: Sequence[Schedule],
    winner: int | None,
    total_steps: int,
    confirmation: pd.DataFrame | None,
) -> Figure:
    figure, (trials, shapes, fresh) = new_figure(1, 3, size=(10.5, 3.7))
    marked = [(0, "original", _ORIGINAL)] + ([(winner, "best", _BEST)] if winner else [])

    losses = table.set_index("trial")["val_loss"].dropna()
    trials.plot(losses.index, losses, "o", color=NEUTRAL_COLOR, alpha=0.6, markersize=4, label="trial")
    trials.plot(losses.index, losses.cummin(), color=NEUTRAL_COLOR, drawstyle="steps-post", label="lowest so far")
    trials.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    trials.set_xlabel("trial")
    name_y_axis(trials, "val_loss")
    _zoom_on_the_contenders(trials, losses)
    for number in table["trial"]:
        _draw_schedule(shapes, schedules[number], total_steps, color=NEUTRAL_COLOR, alpha=0.25, linewidth=0.8)
    for number, name, color in marked:
        if number in losses.index:
            trials.plot(number, losses[number], "o", color=color, markersize=7, label=name)
            _draw_schedule(shapes, schedules[number], total_steps, color=color, linewidth=2)
    shapes.set(xlabel="step", ylabel="sparsity", xlim=(0, total_steps), ylim=(-0.03, 1.03))
    shapes.yaxis.set_major_formatter(PERCENT)

    name_y_axis(fresh, "val_loss")
    if confirmation is None:
        fresh.text(0.5, 0.5, "not run yet", transform=fresh.transAxes, ha="center", color=NEUTRAL_COLOR)
        fresh.set(xticks=[], yticks=[])
    else:
        draw_side_by_side(fresh, confirmation, ["original", "best"], "val_loss")
    fresh.set_xlabel("schedule")

    for axes, title in zip((trials, shapes, fresh), ("Trials", "Schedules tried", "On fresh seeds"), strict=True):
        axes.set_title(title, loc="left", fontsize="medium")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _zoom_on_the_contenders(axes: Axes, losses: "pd.Series[float]") -> None:
    """A few ruinous trials would flatten all the rest, so those far behind become arrows at the top edge."""
    if len(losses) < 5:
        return
    low, middling = losses.min(), max(losses.median(), losses.iloc[0])
    top = low + 3 * (middling - low)
    if low < top < losses.max():
        axes.set_ylim(low - 0.06 * (top - low), top + 0.06 * (top - low))
        beyond = losses.index[losses > axes.get_ylim()[1]]
        axes.plot(beyond, [0.985] * len(beyond), "^", color=NEUTRAL_COLOR, transform=axes.get_xaxis_transform())


def _draw_schedule(axes: Axes, schedule: Schedule, total_steps: int, **style: Any) -> None:
    """The staircase that the masks follow, leaving out stairs too small to see."""
    cuts = cut_steps(schedule, total_steps)
    cuts = np.append(cuts[:: 1 + len(cuts) // 500], cuts[-1])
    levels = sparsities_at(schedule, cuts)
    axes.step([0, *cuts, total_steps], [0, *levels, levels[-1]], where="post", **style)
