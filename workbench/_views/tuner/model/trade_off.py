"""What the main chart shows, live and in the report: each run's score against its sparsity or a cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench._device.budget import UNITS, amount_text
from workbench._graph.store import Doubles
from workbench._network.metrics import title_of
from workbench._studies.statistics import higher_is_better
from workbench._views import chart_layout
from workbench._views.ticks import log_ticks, round_ticks
from workbench._views.tuner.model.curves import Curves
from workbench._views.tuner.model.formatting import count_text, is_percentage, tick_text
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState

_MIN_SPAN = 0.02
_LEVEL_LENGTH = 0.07
_MOST_BAND_HEIGHT = 2 / 3
"""The share of the plot's height that a band may cover on average. The axis is made to hold an ordinary interval."""


def axis_position(x_axis: str, values: ArrayLike) -> Doubles:
    """Where values lie on the x axis. Costs are logarithmic, and 90% to 99% sparsity is as wide as 0 to 90%."""
    ratio = 1 / (1 - np.minimum(values, 0.9999)) if x_axis == "sparsity" else np.divide(values, _least_cost(x_axis))
    return np.asarray(1000 * np.log10(np.maximum(ratio, 1)), float)


def _least_cost(name: str) -> float:
    """The cost at which its axis begins."""
    return 1e-6 if name == "milliseconds" else 1


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: dict[float, str]


class Dot(NamedTuple):
    entry: Entry
    x: float
    y: float
    beyond: int
    """1 if its score is above the axis, and -1 if below. `y` is then the axis's end."""
    fits: bool


@dataclass(frozen=True)
class Scene:
    """The axes and the marks of the main chart, whatever draws it."""

    x: Axis
    y: Axis
    dots: list[Dot]
    chosen: Dot | None
    paths: list[tuple[Entry, Doubles]]
    """The paths of the pinned runs. More would make a tangle."""
    bands: list[tuple[Entry, Doubles]]
    bars: list[tuple[Entry, Doubles]]
    dense: float | None
    gaps: list[Doubles]
    """A line from each fitted model to the dense score on the samples that it was scored on."""
    limit: float | None
    planned: float | None


def path_of(state: TunerState, entry: Entry, curves: Curves) -> Doubles:
    """A run's score against its sparsity as it trained.

    It is empty against a cost, which is known only at the end, and for a fitted model, whose score is from other
    samples.
    """
    if state.x_axis != "sparsity" or entry.is_fitted:
        return np.empty((2, 0))
    return np.array(
        [axis_position("sparsity", curves.history["sparsity"]), curves.history[state.objective.chart_metric]]
    )


def scene_of(state: TunerState, running_path: Doubles | None = None) -> Scene:
    """The chart of the runs that have ended. Until one has, the score axis follows the `running_path`."""
    x_name = state.x_axis
    score = state.objective.chart_metric
    objective = state.objective
    ended = [entry for entry in state.runs.entries if x_name in entry.metrics and math.isfinite(entry.metrics[score])]
    positions = {entry: float(axis_position(x_name, entry.metrics[x_name])) for entry in ended}
    bands = {entry: band for entry in ended if entry.repeats and (band := entry.repeats.band(score)) is not None}
    inliers = _without_outliers(ended, score)
    scores = [entry.metrics[score] for entry in inliers]
    if scores:
        scores += chart_layout.score_range(scores, [bands[entry][1:, -1] for entry in inliers if entry in bands])
    levels = {entry: entry.fit.original[score] for entry in ended if entry.fit and score in entry.fit.original}
    scores += [levels[entry] for entry in inliers if entry in levels]
    if not ended and running_path is not None:
        scores = list(filter(math.isfinite, running_path[1, running_path.shape[1] // 2 :].tolist()))
    y = _score_axis(score, scores, state.zoom)
    limit = _cost_position(x_name, objective.limits)
    planned = None if x_name == "sparsity" else _cost_position(x_name, state.planned_costs)
    reached = [*positions.values(), *(position for position in (limit, planned) if position is not None)]
    dense = state.runs.dense
    x = _sparsity_axis(reached) if x_name == "sparsity" else _cost_axis(x_name, reached)
    dots = [_dot(state, entry, positions[entry], y) for entry in ended]
    paths_of_bands = {entry: np.vstack([axis_position("sparsity", it[0]), it[1:]]) for entry, it in bands.items()}
    return Scene(
        x=x,
        y=y,
        dots=dots,
        chosen=next((dot for dot in dots if dot.entry is state.runs.chosen), None),
        paths=[
            (entry, path_of(state, entry, entry.result.curves))
            for entry in state.runs.entries
            if entry.pinned and entry.result
        ],
        bands=[
            (entry, band)
            for entry, band in paths_of_bands.items()
            if x_name == "sparsity" and entry in inliers and not floods(band, y.low, y.high, _MOST_BAND_HEIGHT)
        ],
        bars=[(entry, np.array([[positions[entry]] * 2, band[1:, -1]])) for entry, band in bands.items()],
        dense=dense.metrics[score] if dense in ended else None,
        gaps=[_gap(positions[entry], entry.metrics[score], level, x) for entry, level in levels.items()],
        limit=limit,
        planned=planned,
    )


def floods(band: Doubles, bottom: float, top: float, most: float) -> bool:
    """Whether a band, as rows of x, low and high, covers on average more than the share `most` of a plot's height."""
    low, high = np.clip(band[1:], bottom, top)
    heights = high - low
    widths = np.abs(np.diff(band[0]))
    return bool(widths @ (heights[1:] + heights[:-1]) / 2 > most * (top - bottom) * widths.sum())


def _cost_position(name: str, costs: Mapping[str, float]) -> float | None:
    return float(axis_position(name, costs[name])) if name in costs else None


def _gap(x: float, score: float, level: float, axis: Axis) -> Doubles:
    return np.array([[x, x, x + _LEVEL_LENGTH * (axis.high - axis.low)], [score, level, level]])


def _dot(state: TunerState, entry: Entry, x: float, axis: Axis) -> Dot:
    value = entry.metrics[state.objective.chart_metric]
    beyond = int(value > axis.high) - int(value < axis.low)
    return Dot(entry, x, min(max(value, axis.low), axis.high), beyond, state.objective.fits(entry.metrics))


def _without_outliers(entries: list[Entry], score: str) -> list[Entry]:
    """The runs that the score axis holds. The baseline is always among them."""
    is_inlier = chart_layout.inliers([entry.metrics[score] for entry in entries], score)
    return [entry for entry, is_kept in zip(entries, is_inlier, strict=True) if is_kept or not entry.number]


def _score_axis(score: str, values: list[float], zoom: int) -> Axis:
    low, high = (min(values), max(values)) if values else (0.1, 0.9)
    margin = max(0.08 * (high - low), (_MIN_SPAN * max(abs(low), abs(high)) - (high - low)) / 2) or 0.5
    span = (high - low + 2 * margin) * 2.0**-zoom
    margin = margin * 2.0 ** -max(zoom, 0)
    is_error = not higher_is_better(score)
    low, high = (low - margin, low - margin + span) if is_error else (high + margin - span, high + margin)
    if is_error or is_percentage(score):
        low = max(low, 0.0)
    ticks = round_ticks(low, min(high, 1.0) if is_percentage(score) else high)
    title = f"validation {title_of(score.removeprefix('val_'))}"
    labels = {float(tick): f"{100 * tick:.6g}%" if is_percentage(score) else tick_text(tick) for tick in ticks}
    return Axis(title, float(ticks[0]), float(ticks[-1]), labels)


def _sparsity_axis(reached: list[float]) -> Axis:
    is_long = max(reached, default=0) > axis_position("sparsity", 0.9901)
    levels = (0, 0.5, 0.9, 0.97, 0.99, 0.999) if is_long else (0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99)
    ticks = {float(np.round(axis_position("sparsity", level))): f"{100 * level:g}%" for level in levels}
    return Axis("sparsity", 0, max(*ticks, *(reached if is_long else ())), ticks)


def _cost_axis(name: str, reached: list[float]) -> Axis:
    least = _least_cost(name)
    costs = least * 10 ** (np.array(reached or [3000.0]) / 1000)
    ticks = log_ticks(max(least, costs.min() / 1.1), costs.max() * 1.1)
    labels = {float(np.round(axis_position(name, tick))): _cost_tick_text(name, tick) for tick in ticks}
    return Axis(f"{UNITS[name]} (log scale)", min(labels), max(labels), labels)


def _cost_tick_text(name: str, tick: float) -> str:
    if name == "milliseconds":
        return amount_text(name, tick)
    return count_text("", tick).replace(".00", "").replace(".0", "")
