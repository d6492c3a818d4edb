"""Figures of sweeps and searches."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import compress, takewhile
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from workbench._device.budget import TIMES, UNITS
from workbench._device.target import Target, target_in_words
from workbench._graph.store import Bools
from workbench._notices import listed
from workbench._pruning.schedules import Schedule, cut_steps, sparsities_at, with_final_sparsity
from workbench._studies.plan import Label, StudyPlan, Variant
from workbench._studies.statistics import by_seed, higher_is_better, summarize
from workbench._studies.wording import number_text, score_text
from workbench._views.chart_layout import inliers, score_range
from workbench._views.figure_parts import PointLabels, SpacedTicks, text_width
from workbench._views.figures import (
    PERCENT,
    Figure,
    add_legend,
    name_score_axis,
    new_figure,
    one_panel,
    series_style,
    shortened,
    sparsity_axis,
)
from workbench._views.palette import NEUTRAL_COLOR, SERIES_COLORS

_AXIS_NAMES = UNITS | {
    "sparsity": "final sparsity",
    "multiplies": "multiplies a sample",
    "file_bytes": "bytes of the saved network",
    "seconds": "training time (seconds)",
}
_NUDGE_POINTS = 7
_SEED_OFFSET = 0.1
_MAX_STRETCH = 5
"""A figure cannot be zoomed, so its axis holds even an outlier that is within this many times the others' range."""
_ORIGINAL_COLOR = SERIES_COLORS[0]
_BEST_COLOR = SERIES_COLORS[1]


def plot_sweep(table: pd.DataFrame, plan: StudyPlan, x: str, y: str, target: Target, ax: Axes | None) -> Figure:
    labels = list(plan.variants)
    figure, axes = one_panel(ax, size=(8.0, 4.4))
    name_axis(axes.yaxis, y, target)
    axes.set_title(f"mean over seeds, with 95% interval{_left_out(table, labels)}", loc="left", fontsize="medium")
    if x == "label":
        _draw_side_by_side(axes, table, labels, y)
        return figure

    points = summarize(table, labels, y, labels[0]).assign(x=summarize(table, labels, x, labels[0])["mean"])
    points = points.dropna(subset=["x", "mean"])
    families = _families({label: plan.variants[label] for label in points.index}, plan)
    # Beside curves, the dense network is a level to compare with; its point at 0% would only waste half the axis.
    has_curves = any(len(family) > 1 for family in families)
    dense = [family[0] for family in families if plan.variants[family[0]].pruning is None]
    levels = dense if has_curves and len(dense) == 1 else []
    drawn = points.drop(index=levels) if x == "sparsity" else points
    _name_x_axis(axes, x, drawn["x"], target)
    points["has_band"] = _scale_to_inliers(axes, points, y)

    legend = [(_draw_level(axes, points.loc[label], with_point=x != "sparsity"), str(label)) for label in levels]
    others = [family for family in families if family[0] not in levels]
    colors = {label: series_style(index)["color"] for index, family in enumerate(others) for label in family}
    points["color"] = [colors.get(label, NEUTRAL_COLOR) for label in points.index]
    single_points = points.loc[[family[0] for family in others if len(family) == 1], "x"]
    for index, family in enumerate(others):
        rows = points.loc[family].sort_values("x")
        if len(family) > 1:
            legend.append(
                (_draw_curve(axes, rows, series_style(index)), _family_name(family, plan, alone=len(others) == 1))
            )
        else:
            overlapping = list(single_points.index[np.isclose(single_points, rows["x"].iloc[0], rtol=2e-3)])
            nudge = _NUDGE_POINTS * (overlapping.index(family[0]) - (len(overlapping) - 1) / 2)
            legend.append((_draw_point(axes, rows.iloc[0], series_style(index), nudge), str(family[0])))
    is_one_curve = len(others) == 1 and len(others[0]) > 1
    _label_points(axes, points.loc[drawn.index], y, others[0] if is_one_curve and x != "sparsity" else [])
    if legend:
        named = [(mark, shortened(name)) for mark, name in legend]
        parent, place = (figure, "outside right upper") if ax is None else (ax, "best")
        add_legend(parent, named, loc=place, ncols=1 + (len(legend) - 1) // 18)
    return figure


def _left_out(table: pd.DataFrame, labels: Sequence[Label]) -> str:
    """Further lines for a title: the mean of a variant that failed on some seeds looks better than it is."""
    failed = table.loc[table["status"] == "failed", "label"].value_counts(sort=False)
    counts = (f"{count} of {shortened(str(label))}" for label, count in failed.items())
    missing = [shortened(label) for label in labels if label not in set(table["label"])]
    lines = {"failed runs, left out": listed(counts, 4), "no result": listed(missing, 4)}
    return "".join(f"\n{title}: {names}" for title, names in lines.items() if names)


def _scale_to_inliers(axes: Axes, points: pd.DataFrame, metric: str, dots: Sequence[list[float]] = ()) -> Bools:
    """Fit the y axis to the means that are no outliers, with their `dots`. Returns whose intervals fit on it too."""
    means = points["mean"].to_numpy(float)
    if not len(means):
        return np.zeros(0, bool)
    bounds = points[["low", "high"]].to_numpy(float)

    def range_of(rows: Bools) -> tuple[float, float]:
        return score_range(np.concatenate([means[rows], *compress(dots, rows)]), bounds[rows])

    is_shown = np.ones(len(means), bool) if metric in _AXIS_NAMES else inliers(means, metric)
    is_shown[0] = True  # The baseline.
    low, high = range_of(is_shown)
    is_shown |= np.abs(means - np.clip(means, low, high)) <= _MAX_STRETCH * (high - low)
    low, high = range_of(is_shown)
    fits = (bounds[:, 0] >= low) & (bounds[:, 1] <= high)
    if not is_shown.all() or (np.isfinite(bounds[:, 0]) & ~fits).any():
        margin = 0.12 * (high - low) or 0.05 * abs(high) or 1
        axes.set_ylim(low - margin, high + margin)
    return np.asarray(fits)


def _label_points(axes: Axes, points: pd.DataFrame, metric: str, named: Sequence[Label]) -> None:
    """Write the labels of the `named` points. A mean off the axis gets a triangle at the edge, and its value."""
    means = points["mean"].to_numpy(float)
    heights = means
    if not axes.get_autoscaley_on():
        low, high = sorted(axes.get_ylim())
        inset = 0.02 * (high - low)
        heights = np.select([means < low, means > high], [low + inset, high - inset], means)
    places = np.column_stack([points["x"].to_numpy(float), heights])
    texts = []
    for label, mean, color, (x, height) in zip(points.index, means, points["color"], places, strict=True):
        parts = [shortened(label)] * (label in named)
        if height != mean:
            axes.scatter(x, height, marker="^" if mean > height else "v", color=color, zorder=3)
            parts.append(number_text(mean) if metric in _AXIS_NAMES else score_text(metric, mean))
        texts.append(": ".join(parts))
    labelled_first = np.argsort([not text for text in texts], kind="stable")
    PointLabels(axes, places[labelled_first], list(filter(None, texts)))


def name_axis(axis: Axis, metric: str, target: Target) -> None:
    """Label the axis of a score or a cost, and format its ticks."""
    if metric not in _AXIS_NAMES:
        name_score_axis(axis, metric)
        return
    axis.set_label_text(_AXIS_NAMES[metric] + f" on {target_in_words(target)}" * (metric in TIMES))
    if metric == "milliseconds":
        axis.set_major_formatter("{x:,g}")
    elif metric != "seconds":
        axis.set_major_formatter(PERCENT if metric == "sparsity" else EngFormatter())


def _draw_side_by_side(axes: Axes, table: pd.DataFrame, labels: Sequence[Label], metric: str) -> None:
    """Draw each label's mean and interval, beside a dot for each of its seeds."""
    colors = [series_style(index)["color"] for index in range(len(labels))]
    points = summarize(table, labels, metric, labels[0]).assign(x=range(len(labels)), color=colors)
    points = points.dropna(subset="mean")
    dots = [list(by_seed(table, label, metric).values()) for label in points.index]
    _scale_to_inliers(axes, points, metric, dots)
    for (_, row), values in zip(points.iterrows(), dots, strict=True):
        axes.plot([row["x"] - _SEED_OFFSET] * len(values), values, ".", color=row["color"], alpha=0.5)
        _draw_point(axes, row, series_style(int(row["x"])), 0)
    _label_points(axes, points, metric, [])
    names = [shortened(label) for label in labels]
    room = axes.bbox.width / len(names)
    rotation = 0 if room > text_width(axes, 1 + max(map(len, names))) else 30 if room > text_width(axes, 4) else 90
    axes.set_xticks(range(len(names)), names, rotation=rotation, ha="right" if rotation == 30 else "center")
    axes.set(xlabel="variant", xlim=(-0.5, len(names) - 0.5))
    axes.grid(False, axis="x")


def _name_x_axis(axes: Axes, metric: str, values: "pd.Series[float]", target: Target) -> None:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    if metric == "sparsity":
        sparsity_axis(axes, high)
        if high > 0 and high - low < 0.1 * (1 - high):
            axes.set_xscale("linear")
            axes.set_xticks([round(high, 3)])
            axes.set_xlim(low - 0.01, high + 0.01)
    elif metric in _AXIS_NAMES and metric != "seconds" and high > 5 * low > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(SpacedTicks(axes, LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,))))
        axes.xaxis.set_minor_formatter(NullFormatter())
    name_axis(axes.xaxis, metric, target)


def _draw_level(axes: Axes, row: Any, *, with_point: bool) -> Any:
    """Draw the dense baseline as a horizontal line with a band."""
    if row["has_band"]:
        axes.axhspan(row["low"], row["high"], color=NEUTRAL_COLOR, alpha=0.15, linewidth=0)
    elif np.isfinite(row["low"]):
        axes.vlines(0.01, row["low"], row["high"], color=NEUTRAL_COLOR, transform=axes.get_yaxis_transform())
    if with_point:
        axes.plot(row["x"], row["mean"], "o", color=NEUTRAL_COLOR)
    return axes.axhline(row["mean"], color=NEUTRAL_COLOR, linestyle="--")


def _draw_curve(axes: Axes, rows: pd.DataFrame, style: dict[str, Any]) -> Any:
    """Draw means with their intervals. The band leaves out an interval that is off the axis, or it would cover all."""
    x, low, high = (rows[name] for name in ("x", "low", "high"))
    axes.fill_between(x, low, high, where=rows["has_band"].tolist(), color=style["color"], alpha=0.18, linewidth=0)
    axes.vlines(x, low, high, color=style["color"], alpha=0.5, linewidth=1)
    return axes.plot(rows["x"], rows["mean"], **style)[0]


def _draw_point(axes: Axes, row: Any, style: dict[str, Any], nudge: float) -> Any:
    """Draw a mean with its interval. `nudge` moves it sideways by so many points, clear of others at the same x."""
    x, mean, low, high = (float(row[name]) for name in ("x", "mean", "low", "high"))
    moved = axes.transData + ScaledTranslation(nudge / 72, 0, axes.figure.dpi_scale_trans)
    axes.plot([x, x], [low, high], color=style["color"], transform=moved)
    (marker,) = axes.plot([x], [mean], linestyle="none", transform=moved, **style)
    axes.update_datalim([(x, mean), (x, low), (x, high)])
    axes.autoscale_view()
    return marker


def _families(variants: dict[Label, Variant], plan: StudyPlan) -> list[list[Label]]:
    """Group the variants that differ in final sparsity alone."""
    families: list[list[Label]] = []
    for label, variant in variants.items():
        same = partial(_same_but_for_sparsity, variant, total_steps=plan.bases[variant.base].total_steps)
        match = next((family for family in families if same(variants[family[0]])), None)
        if match is None:
            families.append([label])
        else:
            match.append(label)
    return families


def _same_but_for_sparsity(first: Variant, second: Variant, total_steps: int) -> bool:
    if first._replace(pruning=None) != second._replace(pruning=None):
        return False
    if first.pruning is None or second.pruning is None or first.pruning == second.pruning:
        return False
    if first.pruning.replace(schedule=second.pruning.schedule) != second.pruning:
        return False
    one, other = (with_final_sparsity(pruning.schedule, 0.5) for pruning in (first.pruning, second.pruning))
    cuts = cut_steps(one, total_steps)
    same_cuts = one.end_step == other.end_step and np.array_equal(cuts, cut_steps(other, total_steps))
    return type(one) is type(other) and same_cuts and np.allclose(sparsities_at(one, cuts), sparsities_at(other, cuts))


def _family_name(family: list[Label], plan: StudyPlan, *, alone: bool) -> str:
    """What the labels have in common besides a number: "cubic" for "cubic 90%" and "cubic 95%"."""
    names = [str(label) for label in family]
    head = re.sub(r"[\d.]*$", "", _common_start(names))
    tail = re.sub(r"^[\d.]*%?", "", _common_start([name[::-1] for name in names])[::-1])
    common = " ".join(filter(None, (head.strip(" ,:=@_-("), tail.strip(" ,:=@_-)"))))
    pruning = plan.variants[family[0]].pruning
    assert pruning is not None
    return common or (type(pruning.schedule).__name__ if alone else f"{names[0]} to {names[-1]}")


def _common_start(names: list[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in alike)


def plot_search(
    table: pd.DataFrame,
    schedules: Sequence[Schedule],
    winner: int | None,
    total_steps: int,
    confirmation: pd.DataFrame | None,
    metric: str,
    reported: str,
    into: object,
) -> Figure:
    figure, (trials, shapes, fresh) = new_figure(1, 3, size=(10.5, 3.7), into=into)
    marked = [(0, "original", _ORIGINAL_COLOR)] + ([(winner, "best", _BEST_COLOR)] if winner else [])

    scores = table.set_index("trial")[metric].dropna()
    sign = -1 if higher_is_better(metric) else 1
    trials.plot(scores.index, scores, "o", color=NEUTRAL_COLOR, alpha=0.6, markersize=4, label="trial")
    best_so_far, label = (scores.cummin(), "lowest so far") if sign > 0 else (scores.cummax(), "highest so far")
    trials.plot(scores.index, best_so_far, color=NEUTRAL_COLOR, drawstyle="steps-post", label=label)
    trials.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    trials.set_xlabel("trial")
    name_score_axis(trials.yaxis, metric)
    _clip_outliers(trials, sign * scores, sign)
    for number in table["trial"]:
        _draw_schedule(shapes, schedules[number], total_steps, color=NEUTRAL_COLOR, alpha=0.25, linewidth=0.8)
    for number, name, color in marked:
        if number in scores.index:
            trials.plot(number, scores[number], "o", color=color, markersize=7, label=name)
            _draw_schedule(shapes, schedules[number], total_steps, color=color, linewidth=2)
    shapes.set(xlabel="step", ylabel="sparsity", xlim=(0, total_steps), ylim=(-0.03, 1.03))
    shapes.yaxis.set_major_formatter(PERCENT)

    name_score_axis(fresh.yaxis, reported)
    if confirmation is None:
        fresh.text(0.5, 0.5, "not run yet", transform=fresh.transAxes, ha="center", color=NEUTRAL_COLOR)
        fresh.set(xticks=[], yticks=[])
    else:
        _draw_side_by_side(fresh, confirmation, ["original", "best"], reported)
    fresh.set_xlabel("schedule")

    left_out = "" if confirmation is None else _left_out(confirmation, ["original", "best"])
    titles = "Trials", "Schedules tried", f"On fresh seeds{left_out}"
    for axes, title in zip((trials, shapes, fresh), titles, strict=True):
        axes.set_title(title, loc="left", fontsize="medium")
    figure.legend(*trials.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _clip_outliers(axes: Axes, losses: "pd.Series[float]", sign: int) -> None:
    """Draw very bad trials as arrows at the edge, so that they do not flatten the rest. A score is `sign * loss`."""
    if len(losses) < 5:
        return
    low = losses.min()
    typical = max(losses.median(), losses.iloc[0])
    top = low + 3 * (typical - low)
    if low < top < losses.max():
        margin = 0.06 * (top - low)
        axes.set_ylim(*sorted((sign * (low - margin), sign * (top + margin))))
        beyond = losses.index[losses > top + margin]
        edge, arrow = (0.985, "^") if sign > 0 else (0.015, "v")
        axes.plot(beyond, [edge] * len(beyond), arrow, color=NEUTRAL_COLOR, transform=axes.get_xaxis_transform())


def _draw_schedule(axes: Axes, schedule: Schedule, total_steps: int, **style: Any) -> None:
    """Draw the staircase that the masks follow, leaving out stairs too small to see."""
    cuts = cut_steps(schedule, total_steps)
    cuts = np.append(cuts[:: 1 + len(cuts) // 500], cuts[-1])
    levels = sparsities_at(schedule, cuts)
    axes.step([0, *cuts, total_steps], [0, *levels, levels[-1]], where="post", **style)
