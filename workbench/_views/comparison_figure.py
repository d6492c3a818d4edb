"""The figure of a comparison of networks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from workbench._data.task_spec import TaskSpec
from workbench._graph.store import Bools
from workbench._views.figures import PERCENT, Figure, add_legend, new_figure, series_style, shortened
from workbench._views.palette import NEUTRAL_COLOR

_MAX_CLASSES = 20
_MAX_TARGETS = 6
_MAX_POINTS = 1000


def _add_network_legend(figure: Figure, labels: list[Any]) -> None:
    entries = [
        (Line2D([], [], linestyle="none", **_style(index)), shortened(label)) for index, label in enumerate(labels)
    ]
    columns = max(1, min(len(entries), 90 // (8 + max(len(name) for _, name in entries))))
    add_legend(figure, entries, loc="outside upper center", ncols=columns)


def _style(index: int, size: int = 6) -> dict[str, Any]:
    return series_style(index) | {"markersize": size}


def plot_classes(by_class: pd.DataFrame, counts: NDArray[Any], is_right: Mapping[Any, Bools], into: object) -> Figure:
    """Plot each class's recall, and beside it the samples that each network gains and loses against the first."""
    recalls = by_class.to_numpy()
    labels = list(is_right)
    present = np.flatnonzero(counts)
    drops = (recalls[present, :1] - recalls[present]).max(axis=1)
    shown = np.sort(present[np.argsort(-drops, kind="stable")[:_MAX_CLASSES]])
    height = 1.5 + max(len(shown) * (0.16 + 0.06 * len(labels)), 0.4 * len(labels), 1.4)
    figure, (classes, *others) = new_figure(1, 1 + (len(labels) > 1), size=(10.0, height), into=into)
    positions = np.arange(len(shown))
    for index in range(len(labels)):
        rows = positions + 0.6 * ((index + 0.5) / len(labels) - 0.5)
        classes.hlines(rows, recalls[shown, 0], recalls[shown, index], color=_style(index)["color"], alpha=0.4)
        classes.plot(recalls[shown, index], rows, linestyle="none", **_style(index))
    classes.set_yticks(positions, [f"{shortened(by_class.index[row])} ({counts[row]:,})" for row in shown])
    classes.set(xlabel="recall", ylabel="class (samples)", xlim=(-0.03, 1.03), ylim=(max(len(shown), 1) - 0.5, -0.5))
    classes.xaxis.set_major_formatter(PERCENT)
    title = "Recall by class" + (f": the {len(shown)} that fall most" if len(shown) < len(present) else "")
    classes.set_title(title, loc="left", fontsize="medium")
    for axes in others:
        _draw_changes(axes, is_right)
    _add_network_legend(figure, labels)
    return figure


def _draw_changes(axes: Axes, is_right: Mapping[Any, Bools]) -> None:
    (first, before), *others = is_right.items()
    largest = 1
    for index, (_, after) in enumerate(others, 1):
        lost = int((before & ~after).sum())
        gained = int((after & ~before).sum())
        for count, sign, alpha in ((lost, -1, 1.0), (gained, 1, 0.45)):
            axes.barh(index, sign * count, 0.5, color=_style(index)["color"], alpha=alpha)
            side = "left" if sign > 0 else "right"
            axes.annotate(
                f"{count:,}", (sign * count, index), (4 * sign, 0), textcoords="offset points", ha=side, va="center"
            )
        largest = max(largest, lost, gained)
    axes.axvline(0, color=NEUTRAL_COLOR, linewidth=0.8)
    axes.set_yticks(range(1, len(is_right)), [shortened(label) for label, _ in others])
    axes.set(xlabel="samples now wrong  |  samples now right", xlim=(-1.3 * largest, 1.3 * largest))
    axes.set_ylim(len(others) + 0.7, 0.3)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, symmetric=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{abs(count):,.0f}"))
    axes.grid(False, axis="y")
    axes.set_title(f"Answers that differ from {shortened(first)}", loc="left", fontsize="medium")


def plot_errors(truth: NDArray[Any], outputs: Mapping[Any, NDArray[Any]], spec: TaskSpec, into: object) -> Figure:
    """Plot every network's errors against the true value, in a panel for each of the first few targets."""
    width = truth.shape[-1]
    count = min(width, _MAX_TARGETS)
    stride = -(-truth.size // width // _MAX_POINTS)
    figure, panels = new_figure(-(-count // 3), min(count, 3), panels=count, into=into)
    true = truth.reshape(-1, width)[::stride].astype(np.float64)
    for target, axes in enumerate(panels):
        for index, predicted in enumerate(outputs.values()):
            errors = predicted.reshape(-1, width)[::stride, target] - true[:, target]
            axes.plot(true[:, target], errors, linestyle="none", alpha=0.5, **_style(index, 3))
        axes.axhline(0, color=NEUTRAL_COLOR, linewidth=0.8)
        name = shortened(spec.columns[target]) if spec.columns else f"target {target}" if width > 1 else "value"
        axes.set(xlabel=f"true {name}", ylabel="prediction less truth")
    _add_network_legend(figure, list(outputs))
    return figure
