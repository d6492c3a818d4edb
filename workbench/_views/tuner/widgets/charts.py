"""The live charts of how runs went: sparsity and loss by step, and sparsity by layer."""

import math
from collections.abc import Sequence

import ipywidgets
import numpy as np

from workbench._graph.store import Doubles
from workbench._pruning.schedules import Schedule
from workbench._views.palette import NEUTRAL_COLOR
from workbench._views.ticks import log_ticks, round_ticks
from workbench._views.tuner.model.curves import Curves, SchedulePreview
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.trade_off import floods
from workbench._views.widget_tools import (
    TEXT_COLOR,
    Chart,
    Lines,
    bar_list,
    set_lines,
    styled,
)

_MOST_BAND_HEIGHT = 1 / 3


def _without_flat_points(curve: Doubles) -> Doubles:
    """The same line with fewer points, since the browser's time goes with their number."""
    is_level = np.diff(curve[1], prepend=np.nan, append=np.nan) == 0
    return curve[:, ~(is_level[:-1] & is_level[1:])]


def _downsampled(curve: Doubles) -> Doubles:
    """At most 200 points of a smoothed curve, the last among them."""
    return curve[:, ::-1][:, :: 1 + curve.shape[1] // 200][:, ::-1]


def _positive(curve: Doubles) -> Doubles:
    """The curve with its values above 0, for a logarithmic axis: a loss can reach 0, and a band can pass it."""
    return np.vstack([curve[0], np.maximum(curve[1:], 1e-9)])


class RunChart(Chart):
    """A chart of several runs. The run in focus has a mark of its own, which is all that a frame redraws."""

    def __init__(self, css_class: str, title: str, x_label: str, y_label: str, *, log_y: bool = False) -> None:
        super().__init__(css_class, title, x_label, y_label, log_y=log_y)
        self.window = self.add(Lines, fill="inside", stroke_width=0, fill_colors=[NEUTRAL_COLOR])
        self.window.fill_opacities = [0.13]
        self.bands = self.add(Lines, fill="inside", stroke_width=0, close_path=True)
        self.others = self.add(Lines, stroke_width=1.25)
        self.guide = self.add(Lines, colors=[TEXT_COLOR], stroke_width=1)
        self.focus = self.add(Lines, stroke_width=2.25)

    def set_size(self, height: int, margin: dict[str, int]) -> None:
        self.figure.layout.height = f"{height}px"
        self.figure.fig_margin = margin
        self.x_axis.label_offset = f"{margin['bottom'] - 6}px"

    def draw_others(self, curves: Sequence[tuple[Entry, Doubles]]) -> None:
        fade = 0.8 if len(curves) <= 8 else 0.35
        opacities = [1.0 if entry.pinned or not entry.number else fade for entry, _ in curves]
        colors = [entry.color for entry, _ in curves]
        set_lines(self.others, [curve for _, curve in curves], colors=colors, opacities=opacities)

    def draw_bands(self, bands: Sequence[tuple[Entry, Doubles]]) -> None:
        outlines = [np.array([[*x, *x[::-1]], [*low, *high[::-1]]]) for _, (x, low, high) in bands]
        colors = [entry.color for entry, _ in bands]
        set_lines(self.bands, outlines, colors=colors, fill_colors=colors, fill_opacities=[0.25] * len(bands))

    def draw_window(self, start: int, end: int) -> None:
        low = self.y_axis.scale.min
        high = self.y_axis.scale.max
        set_lines(self.window, [np.array([[start, start, end, end], [low, high, high, low]], dtype=float)])


class Charts:
    def __init__(self, total_steps: int) -> None:
        self.schedule = RunChart("wb-schedule", "Sparsity by step", "step", "sparsity")
        self.loss = RunChart("wb-loss", "Loss by step", "step", "training loss (log scale)", log_y=True)
        self.layers = styled(ipywidgets.HTML(), "wb-layers")
        self.schedule.set_size(128, {"top": 10, "bottom": 35, "left": 58, "right": 12})
        self.schedule.y_axis.label_offset = "44px"
        self.details = [self.loss.widget, self.layers]

        self._window = (0, 0)
        self._bands: list[tuple[Entry, Doubles]] = []
        for chart in (self.schedule, self.loss):
            chart.set_range(chart.x_axis, round_ticks(0, total_steps, whole=True), total_steps)
        self.schedule.set_range(self.schedule.y_axis, np.linspace(0, 1, 3))
        self.schedule.y_axis.tick_format = ".0%"
        self.schedule.set_title("Sparsity by step", "drag the handles")
        self.loss.set_title("Loss by step", "smoothed; pruning window shaded")
        self.planned = self.schedule.guide

    def draw_preview(self, preview: SchedulePreview, schedule: Schedule) -> None:
        set_lines(self.planned, [preview.sparsity_by_step])
        self._window = (schedule.start_step, schedule.end_step)
        self.schedule.draw_window(*self._window)
        self.loss.draw_window(*self._window)

    def draw_ended(self, entries: Sequence[Entry], focus: Entry | None) -> None:
        """Draw everything but the curves of the run in focus."""
        ended = [(entry, entry.result.curves) for entry in entries if entry.result is not None]
        others = [(entry, curves) for entry, curves in ended if entry is not focus]
        self.schedule.draw_others([(entry, _without_flat_points(curves.sparsity_by_step)) for entry, curves in others])
        self.loss.draw_others([(entry, _positive(_downsampled(curves.loss_by_step))) for entry, curves in others])
        repeated = [(entry, entry.repeats) for entry in entries if entry.repeats is not None]
        self._bands = [(entry, _positive(np.array(repeats.loss_band))) for entry, repeats in repeated]

    def draw_focus(self, focus: Entry | None, curves: Curves | None) -> None:
        color = focus.color if focus else NEUTRAL_COLOR
        set_lines(
            self.schedule.focus, [_without_flat_points(curves.sparsity_by_step)] if curves else [], colors=[color]
        )
        set_lines(self.loss.focus, [_positive(curves.loss_by_step)] if curves else [], colors=[color])
        title = f"Sparsity by layer: {focus.label}" if focus else "Sparsity by layer"
        self.layers.value = bar_list(title, curves.layers if curves else {}, color)
        self._fit_loss_range()
        self._draw_loss_bands()

    def _fit_loss_range(self) -> None:
        losses = _finite([mark.y for mark in (self.loss.others, self.loss.focus)])
        low, high = (losses.min(), losses.max()) if losses.size else (0.1, 1)
        top = float(f"{1.3 * high:.1g}")
        ticks = log_ticks(low, high)
        self.loss.set_range(self.loss.y_axis, ticks, top if high <= top < ticks[-1] else None)
        self.loss.draw_window(*self._window)

    def _draw_loss_bands(self) -> None:
        losses = self.loss.y_axis.scale
        limits = math.log(losses.min), math.log(losses.max), _MOST_BAND_HEIGHT
        self.loss.draw_bands(
            [
                (entry, band)
                for entry, band in self._bands
                if not floods(np.vstack([band[0], np.log(band[1:])]), *limits)
            ]
        )


def _finite(arrays: Sequence[Doubles]) -> Doubles:
    values: Doubles = np.concatenate([np.ravel(array) for array in arrays])
    return values[np.isfinite(values)]
