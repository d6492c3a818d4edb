"""Static matplotlib figures of runs, made without pyplot's global state."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from workbench._network.metrics import is_share
from workbench._runs.experiment import Run
from workbench._studies.plan import score_columns
from workbench._studies.statistics import score_name
from workbench._studies.wording import score_title
from workbench._views.figure_parts import PlainNumbers, SpacedTicks
from workbench._views.palette import NEUTRAL_COLOR, RUN_COLORS, SERIES_COLORS

PERCENT = FuncFormatter(lambda share, _: f"{round(100 * share, 6):g}%")

_ROUND_STEPS = [1, 2, 5, 10]
_SPARSITY_TICKS = [0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999]
_MARKERS = "os^Dv"  # Tell runs apart once the colours repeat.
_PANEL_LEGEND: dict[str, Any] = {"loc": "best", "fontsize": "small", "edgecolor": "0.85", "borderpad": 0.5}


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook shows as a picture even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] | None = None,
    panels: int | None = None,
    into: object = None,
) -> tuple[Figure, list[Axes]]:
    """A figure in the project's style, or the user's own, and its first `panels` axes by row. `size` is in inches."""
    if not isinstance(into, matplotlib.figure.FigureBase | None):
        raise TypeError(f"figure ({into!r:.60}) must be a matplotlib Figure or SubFigure: this plot has several panels")
    size = size or (min(10.0, 2.0 + 4.0 * columns), 0.8 + 2.8 * rows)
    figure = Figure(figsize=size, dpi=100, layout="constrained") if into is None else into
    has_layout = figure.figure.get_layout_engine() is not None
    grid = figure.add_gridspec(rows, columns, **dict.fromkeys(("wspace", "hspace"), 0.05 if has_layout else 0.4))
    subplots = [figure.add_subplot(grid[position]) for position in range(panels or rows * columns)]
    for axes in subplots:
        axes.set_prop_cycle(color=SERIES_COLORS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.6)
        axes.set_axisbelow(True)
        axes.xaxis.set_major_formatter(PlainNumbers())
        axes.yaxis.set_major_formatter(PlainNumbers())
        axes.xaxis.set_major_locator(SpacedTicks(axes, MaxNLocator("auto", steps=_ROUND_STEPS)))
        axes.yaxis.set_major_locator(MaxNLocator("auto", steps=_ROUND_STEPS))
    return cast(Figure, figure), subplots


def one_panel(ax: object, *, size: tuple[float, float]) -> tuple[Figure, Axes]:
    """A figure with one panel, or the user's own axes, which keep their style."""
    if ax is None:
        figure, (axes,) = new_figure(size=size)
        return figure, axes
    if not isinstance(ax, Axes):
        raise TypeError(f"ax ({ax!r:.60}) must be a matplotlib Axes")
    return cast(Figure, ax.figure), ax


def plain(text: object) -> str:
    """The user's text, escaped so that matplotlib does not read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def shortened(text: object) -> str:
    """The user's text on one line of at most 36 characters, escaped for matplotlib."""
    name = " ".join(str(text).split())
    return plain(name if len(name) <= 36 else f"{name[:20]}…{name[-15:]}")


def series_style(index: int) -> dict[str, Any]:
    """The colour and marker of a series. Neighbours differ in both."""
    cycle, position = divmod(index, len(SERIES_COLORS))
    return {"color": SERIES_COLORS[position], "marker": _MARKERS[(cycle + position) % len(_MARKERS)], "markersize": 5}


def name_score_axis(axis: Axis, column: str) -> None:
    axis.set_label_text(shortened(score_title(column)))
    axis.set_major_formatter(PERCENT if is_share(score_name(column)) else PlainNumbers())


def sparsity_axis(axes: Axes, highest: float) -> None:
    """Make x a sparsity axis. Past 90% each halving of the survivors gets equal room, as that is where runs differ."""
    axes.set_xlabel("sparsity")
    if 0.9 < highest < 1:
        axes.set_xscale("function", functions=(lambda s: -np.log1p(-np.minimum(s, 1 - 1e-9)), lambda x: -np.expm1(-x)))
        axes.xaxis.set_major_locator(SpacedTicks(axes, FixedLocator(_SPARSITY_TICKS)))
        axes.xaxis.set_minor_locator(NullLocator())
    elif highest == 0:
        axes.set_xlim(-0.05, 1)
    axes.xaxis.set_major_formatter(PERCENT)


def plot_run(run: Run, into: object) -> Figure:
    """One run's loss, accuracy, metrics and sparsity, with its pruning window marked."""
    figure, panels = _draw_runs([run], into)
    if window := _pruning_window(run):
        edge = 4 if window[0] == window[1] else 0  # A single cut has no width of its own.
        for axes in panels[:-1]:
            band = axes.axvspan(*window, color=NEUTRAL_COLOR, alpha=0.15, linewidth=edge, zorder=0)
        panels[-2].legend([band], ["pruning window"], **_PANEL_LEGEND)
    return figure


def plot_runs(runs: Mapping[str, Run], *, figure: matplotlib.figure.FigureBase | None = None) -> Figure:
    """Plot several runs on top of each other.

    The panels are those of `Run.plot`. They show the loss, the validation accuracy, each metric and the sparsity by
    step, and the validation loss against the sparsity. A run from a `Tuner` keeps the colour that it has there.

    Args:
        runs: A dict from labels to runs. The labels go into the legend.
        figure: The matplotlib `Figure` or `SubFigure` to draw in. With None, a new figure is made.

    Returns:
        The matplotlib figure.

    Raises:
        TypeError: If `runs` is not a dict of runs, or `figure` is not a figure.
        ValueError: If `runs` is empty.
    """
    if not isinstance(runs, Mapping):
        raise TypeError(f"runs must be a mapping from labels to runs, not {type(runs).__name__}")
    if not runs:
        raise ValueError("runs must hold at least one run, but it is empty")
    for label, run in runs.items():
        if not isinstance(run, Run):
            raise TypeError(f"runs[{label!r}] must be a Run, not {type(run).__name__}")
    drawn, _ = _draw_runs(list(runs.values()), figure)
    entries = [Line2D([], [], **style) for style in _run_styles(list(runs.values()))]
    labels = [plain(label) for label in runs]
    columns = max(1, min(len(runs), 100 // (8 + max(map(len, labels)))))
    add_legend(drawn, list(zip(entries, labels, strict=True)), loc="outside upper center", ncols=columns)
    return drawn


def add_legend(parent: Figure | Axes, entries: list[tuple[Any, str]], **placing: Any) -> None:
    legend = parent.legend([mark for mark, _ in entries], ["-"] * len(entries), frameon=False, **placing)
    # Set afterwards, since matplotlib may drop an entry whose label starts with an underscore.
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)


def _run_styles(runs: list[Run]) -> list[dict[str, Any]]:
    """A style for each run. A Tuner's runs keep their colours, and the others take those used least."""
    uses = Counter(RUN_COLORS[run] for run in runs if run in RUN_COLORS)
    colors = []
    for run in runs:
        colors.append(RUN_COLORS.get(run) or min(SERIES_COLORS, key=uses.__getitem__))
        uses[colors[-1]] += run not in RUN_COLORS
    cycles = [colors[:index].count(color) for index, color in enumerate(colors)]
    markers = [_MARKERS[cycle % len(_MARKERS)] for cycle in cycles]
    return [{"color": color, "marker": marker, "markersize": 4} for color, marker in zip(colors, markers, strict=True)]


def _draw_runs(runs: list[Run], into: object) -> tuple[Figure, list[Axes]]:
    """Draw the panels by step, and last the panel of loss against sparsity."""
    tables = [(run.history, run.trace) for run in runs]
    has_accuracy = any(history["val_accuracy"].notna().any() for history, _ in tables)
    _, accuracy, *metrics = score_columns(run.experiment for run in runs)
    scores = [accuracy] * has_accuracy + metrics
    rows, columns = (2, 2) if len(scores) == 1 else (1 + -(-len(scores) // 3), 3)
    size = (9.5 if columns == 2 else 10.5, 1.0 + 2.4 * rows)
    figure, panels = new_figure(rows, columns, size=size, panels=3 + len(scores), into=into)
    loss = panels[0]
    sparsity = panels[-2]
    trade_off = panels[-1]
    for axes in panels[:-1]:
        axes.set_xlabel("step")
        if axes is not loss:
            axes.sharex(loss)

    for style, (history, trace) in zip(_run_styles(runs), tables, strict=True):
        loss.plot(trace["step"], trace["loss"], color=style["color"], linewidth=1, alpha=0.4, zorder=1)
        loss.plot(history["step"], history["val_loss"], **style)
        sparsity.plot(trace["step"], trace["sparsity"], color=style["color"], drawstyle="steps-post")
        sparsity.plot(history["step"], history["sparsity"], linestyle="none", **style)
        trade_off.plot(history["sparsity"], history["val_loss"], **style)
        trade_off.scatter(history["sparsity"][-1:], history["val_loss"][-1:], 110, "none", edgecolors=style["color"])
        for axes, column in zip(panels[1:-2], scores, strict=True):
            if column in history:
                axes.plot(history["step"], history[column], **style)

    loss.xaxis.set_major_locator(SpacedTicks(loss, MaxNLocator("auto", steps=_ROUND_STEPS, integer=True)))
    loss.set_ylabel("loss")
    _skip_initial_losses(loss, tables)
    _add_style_legend(loss, training={"linewidth": 1, "alpha": 0.5}, validation={"marker": "o", "markersize": 4})
    _add_style_legend(trade_off, latest={"linestyle": "none", "marker": "o", "markersize": 10, "fillstyle": "none"})
    for axes, column in zip(panels[1:-2], scores, strict=True):
        name_score_axis(axes.yaxis, column)
    sparsity.set(ylabel="sparsity", ylim=(-0.03, 1.03))
    sparsity.yaxis.set_major_formatter(PERCENT)
    trade_off.set_ylabel("validation loss")
    sparsity_axis(trade_off, max((value for history, _ in tables for value in history["sparsity"]), default=0.0))
    return figure, panels


def _add_style_legend(axes: Axes, **styles: dict[str, Any]) -> None:
    """Say in the panel what each kind of mark means, whatever its run's colour."""
    entries = [Line2D([], [], color=NEUTRAL_COLOR, label=label, **style) for label, style in styles.items()]
    axes.legend(handles=entries, **_PANEL_LEGEND)


def _skip_initial_losses(axes: Axes, tables: list[tuple[pd.DataFrame, pd.DataFrame]]) -> None:
    """Scale a loss panel to what follows the untrained network's loss, which would flatten all the rest."""
    losses = [value for history, _ in tables for value in history["val_loss"]]
    losses += [value for _, trace in tables for value in trace["loss"].iloc[len(trace) // 20 :]]
    finite = [value for value in losses if np.isfinite(value)]
    low = min(finite, default=0.0)
    high = max(finite, default=0.0)
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))


def _pruning_window(run: Run) -> tuple[int, int] | None:
    """The part of the schedule's window that the run has reached."""
    pruning = run.experiment.pruning
    if pruning is None or pruning.schedule.start_step > run.step:
        return None
    return pruning.schedule.start_step, min(pruning.schedule.end_step, run.step)
