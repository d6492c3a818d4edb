"""What the main chart shows: each run's score against its sparsity or a cost. Both the live and the still one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench._graph.store import Doubles
from workbench._network.budget import UNITS
from workbench._network.metrics import title_of
from workbench._studies.statistics import as_loss, higher_is_better
from workbench._views.ticks import log_ticks, round_ticks
from workbench._views.tuner.model.curves import Curves
from workbench._views.tuner.model.formatting import count_text, is_percentage
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState

_FAR = 6
"""An outlier is this many times as far behind the best run as the median run is,"""
_LEAST_GAP = {False: 0.5, True: 0.1}
"""and behind by this share of the best score, by whether higher is better."""
_LEAST_SPAN = 0.02
_LEVEL_LENGTH = 0.07


def place(x_axis: str, values: ArrayLike) -> Doubles:
    """Costs lie on a logarithmic axis. On that of sparsity, 90% to 99% gets as much room as 0 to 90%."""
    left = 1 / (1 - np.minimum(values, 0.9999)) if x_axis == "sparsity" else np.maximum(values, 1)
    return np.asarray(1000 * np.log10(left), float)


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
    x: Axis
    y: Axis
    dots: list[Dot]
    paths: list[tuple[Entry, Doubles]]
    """Of the pinned runs. More would make a tangle."""
    bands: list[tuple[Entry, Doubles]]
    bars: list[tuple[Entry, Doubles]]
    dense: float | None
    gaps: list[Doubles]
    """A line from each fitted model to the dense score on the samples that it was scored on."""
    limit: float | None
    planned: float | None


def path_of(state: TunerState, entry: Entry, curves: Curves) -> Doubles:
    """The way to a run's score. Costs are known only at the end, and a fitted model's score is from other samples."""
    if state.x_axis != "sparsity" or entry.is_fitted:
        return np.empty((2, 0))
    return np.array([place("sparsity", curves.history["sparsity"]), curves.history[state.objective.charted]])


def scene_of(state: TunerState, under_way: Doubles | None = None) -> Scene:
    """The axes fit where runs ended; until one has, where the path `under_way` has got to."""
    x_name = state.x_axis
    score = state.objective.charted
    objective = state.objective
    ended = [it for it in state.runs.entries if x_name in it.figures and math.isfinite(it.figures[score])]
    places = {entry: float(place(x_name, entry.figures[x_name])) for entry in ended}
    bands = {entry: band for entry in ended if entry.repeats and (band := entry.repeats.band(score)) is not None}
    near = _without_outliers(ended, score)
    scores = [entry.figures[score] for entry in near] + [it for e in near if e in bands for it in bands[e][1:, -1]]
    levels = {it: it.fit.original[score] for it in ended if it.fit and score in it.fit.original}
    scores += [levels[it] for it in near if it in levels]
    if not ended and under_way is not None:
        scores = [it for it in under_way[1, under_way.shape[1] // 2 :].tolist() if math.isfinite(it)]
    y = _score_axis(score, scores, state.zoom)
    limit, planned = (
        None if it is None else float(place(x_name, it))
        for it in (objective.limits.get(x_name), state.planned_costs.get(x_name) if x_name != "sparsity" else None)
    )
    reached = [*places.values(), *(it for it in (limit, planned) if it is not None)]
    dense = state.runs.dense
    x = _sparsity_axis(reached) if x_name == "sparsity" else _cost_axis(x_name, reached)
    return Scene(
        x,
        y,
        [_dot(state, entry, places[entry], y) for entry in ended],
        [(it, path_of(state, it, it.result.curves)) for it in state.runs.entries if it.pinned and it.result],
        [(it, np.vstack([place(x_name, band[0]), band[1:]])) for it, band in bands.items() if x_name == "sparsity"],
        [(it, np.array([[places[it]] * 2, band[1:, -1]])) for it, band in bands.items()],
        dense.figures[score] if dense in ended else None,
        [_gap(places[it], it.figures[score], level, x) for it, level in levels.items()],
        limit,
        planned,
    )


def _gap(x: float, score: float, level: float, axis: Axis) -> Doubles:
    return np.array([[x, x, x + _LEVEL_LENGTH * (axis.high - axis.low)], [score, level, level]])


def _dot(state: TunerState, entry: Entry, x: float, axis: Axis) -> Dot:
    value = entry.figures[state.objective.charted]
    beyond = int(value > axis.high) - int(value < axis.low)
    return Dot(entry, x, min(max(value, axis.low), axis.high), beyond, state.objective.fits(entry.figures))


def _without_outliers(entries: list[Entry], score: str) -> list[Entry]:
    if len(entries) < 3:
        return entries
    losses = np.array([as_loss(score, entry.figures[score]) for entry in entries])
    gaps = losses - losses.min()
    most = max(_FAR * np.sort(gaps)[(len(gaps) - 1) // 2], _LEAST_GAP[higher_is_better(score)] * abs(losses.min()))
    return [entry for entry, gap in zip(entries, gaps, strict=True) if gap <= most or not entry.number]


def _score_axis(score: str, values: list[float], zoom: int) -> Axis:
    low, high = (min(values), max(values)) if values else (0.1, 0.9)
    margin = max(0.08 * (high - low), (_LEAST_SPAN * max(abs(low), abs(high)) - (high - low)) / 2) or 0.5
    span = (high - low + 2 * margin) * 2.0**-zoom
    margin = margin * 2.0 ** -max(zoom, 0)
    is_error = not higher_is_better(score)
    low, high = (low - margin, low - margin + span) if is_error else (high + margin - span, high + margin)
    if is_error or is_percentage(score):
        low = max(low, 0.0)
    ticks = round_ticks(low, min(high, 1.0) if is_percentage(score) else high)
    title = f"validation {title_of(score.removeprefix('val_'))}"
    labels = {float(it): f"{100 * it:.6g}%" if is_percentage(score) else f"{it:.6g}" for it in ticks}
    return Axis(title, float(ticks[0]), float(ticks[-1]), labels)


def _sparsity_axis(reached: list[float]) -> Axis:
    is_long = max(reached, default=0) > place("sparsity", 0.9901)
    levels = (0, 0.5, 0.9, 0.97, 0.99, 0.999) if is_long else (0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99)
    ticks = {float(np.round(place("sparsity", it))): f"{100 * it:g}%" for it in levels}
    return Axis("sparsity", 0, max(*ticks, *(reached if is_long else ())), ticks)


def _cost_axis(name: str, reached: list[float]) -> Axis:
    costs = 10 ** (np.array(reached or [3000.0]) / 1000)
    ticks = log_ticks(max(1, costs.min() / 1.1), costs.max() * 1.1)
    labels = {float(np.round(place(name, it))): count_text("", it).replace(".00", "").replace(".0", "") for it in ticks}
    return Axis(f"{UNITS[name]} (log scale)", min(labels), max(labels), labels)
