"""The live charts: sparsity and loss by step, validation loss against sparsity, and sparsity by layer."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
import numpy as np

from workbench._graph.store import Doubles
from workbench._pruning.schedules import Schedule
from workbench._views.palette import NEUTRAL_COLOR
from workbench._views.tuner.curves import Curves, Plan
from workbench._views.tuner.run_list import Entry
from workbench._views.widget_tools import (
    INK,
    Chart,
    Lines,
    Scatter,
    bar_list,
    log_ticks,
    round_ticks,
    set_lines,
    styled,
    update,
)

_SPARSITY_TICKS = (0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)


def _nines(sparsity: Any) -> Any:
    """Where a sparsity lies on an axis that gives 90% to 99% as much room as 0 to 90%."""
    return -1000 * np.log10(1 - np.minimum(sparsity, 0.9999))


def _stretched(curve: Doubles) -> Doubles:
    return np.vstack([_nines(curve[0]), curve[1:]])


def _positive(curve: Doubles) -> Doubles:
    """For a logarithmic axis: a loss can reach 0, and a band can pass it."""
    return np.vstack([curve[0], np.maximum(curve[1:], 1e-9)])


class _RunChart(Chart):
    """Bands at the back, then the other runs as one mark, a guide, and the run in focus: all a frame redraws."""

    def __init__(self, css_class: str, title: str, x_label: str, y_label: str, *, log_y: bool = False) -> None:
        super().__init__(css_class, title, x_label, y_label, log_y=log_y)
        self.window = self.add(Lines, fill="inside", stroke_width=0, fill_colors=[NEUTRAL_COLOR])
        self.window.fill_opacities = [0.13]
        self.bands = self.add(Lines, fill="inside", stroke_width=0, close_path=True)
        self.others = self.add(Lines, stroke_width=1.25)
        self.guide = self.add(Lines, colors=[INK], stroke_width=1)
        self.focus = self.add(Lines, stroke_width=2.25)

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
        low, high = self.y_axis.scale.min, self.y_axis.scale.max
        set_lines(self.window, [np.array([[start, start, end, end], [low, high, high, low]], dtype=float)])


class Charts:
    def __init__(self, total_steps: int, on_choose: Callable[[Entry], None]) -> None:
        self.schedule = _RunChart("wb-schedule", "Sparsity by step", "step", "sparsity")
        self.loss = _RunChart("wb-loss", "Loss by step", "step", "training loss (log scale)", log_y=True)
        self.frontier = _RunChart("wb-frontier", "Validation loss against sparsity", "sparsity", "validation loss")
        self.layers = styled(ipywidgets.HTML(), "wb-layers")
        self.widgets = [self.schedule.widget, self.frontier.widget, self.loss.widget, self.layers]

        self._window = (0, 0)
        for chart in (self.schedule, self.loss):
            chart.set_range(chart.x_axis, round_ticks(0, total_steps, whole=True), total_steps)
        self.schedule.set_range(self.schedule.y_axis, np.linspace(0, 1, 5))
        self.schedule.y_axis.tick_format = ".0%"
        self.schedule.set_title("Sparsity by step", "drag the handles")
        self.loss.set_title("Loss by step", "smoothed; pruning window shaded")
        self.planned = self.schedule.guide
        self._dense_level = self.frontier.guide
        update(self._dense_level, colors=[NEUTRAL_COLOR], line_style="dashed")
        self._error_bars = self.frontier.add(Lines, stroke_width=2)
        self.finals = self.frontier.add(Scatter, default_size=70, apply_clip=False)
        self.finals.on_element_click(lambda _, event: on_choose(self._with_finals[event["data"]["index"]]))
        self._with_finals: list[Entry] = []
        self.frontier.x_axis.tick_labels = {str(round(_nines(s))): f"{100 * s:g}%" for s in _SPARSITY_TICKS}

    def draw_plan(self, plan: Plan, schedule: Schedule) -> None:
        set_lines(self.planned, [plan.sparsity_by_step])
        self._window = (schedule.start_step, schedule.end_step)
        self.schedule.draw_window(*self._window)
        self.loss.draw_window(*self._window)

    def draw_ended(self, entries: Sequence[Entry], focus: Entry | None) -> None:
        """Everything but the curves of the run in focus."""
        ended = [(entry, entry.result.curves) for entry in entries if entry.result is not None]
        others = [(entry, curves) for entry, curves in ended if entry is not focus]
        self.schedule.draw_others([(entry, curves.sparsity_by_step) for entry, curves in others])
        self.loss.draw_others([(entry, _positive(curves.loss_by_step)) for entry, curves in others])
        # Many paths make a tangle, so an unpinned run shows only where it ended.
        self.frontier.draw_others([(e, _stretched(curves.val_loss_by_sparsity)) for e, curves in others if e.pinned])

        repeated = [(entry, entry.repeats) for entry in entries if entry.repeats is not None]
        self.loss.draw_bands([(entry, _positive(np.array(repeats.loss_band))) for entry, repeats in repeated])
        bands = [(entry, _stretched(np.array(repeats.val_loss_band))) for entry, repeats in repeated]
        self.frontier.draw_bands(bands)
        bars = [np.array([[x[-1], x[-1]], [low[-1], high[-1]]]) for _, (x, low, high) in bands]
        set_lines(self._error_bars, bars, colors=[entry.color for entry, _ in bands])

        finished = [(entry, curves) for entry, curves in ended if entry.run.status == "finished"]
        self._with_finals = [entry for entry, _ in finished]
        x, y = np.reshape([curves.val_loss_by_sparsity[:, -1] for _, curves in finished], (-1, 2)).T
        update(self.finals, x=_nines(x), y=y, colors=[entry.color for entry, _ in finished] or [NEUTRAL_COLOR])
        dense = [loss for entry, loss in zip(self._with_finals, y, strict=True) if not entry.number]
        set_lines(self._dense_level, [np.array([[0, _nines(1)], [loss, loss]]) for loss in dense])

    def draw_focus(self, focus: Entry | None) -> None:
        """The run that trains now, or else the chosen one."""
        shown = [focus.result.curves if focus.result else Curves.of(focus.run)] if focus else []
        color = focus.color if focus else NEUTRAL_COLOR
        set_lines(self.schedule.focus, [curves.sparsity_by_step for curves in shown], colors=[color])
        set_lines(self.loss.focus, [_positive(curves.loss_by_step) for curves in shown], colors=[color])
        set_lines(self.frontier.focus, [_stretched(curves.val_loss_by_sparsity) for curves in shown], colors=[color])
        title = f"Sparsity by layer: {focus.label}" if focus else "Sparsity by layer"
        self.layers.value = bar_list(title, shown[0].layers if focus else {}, color)
        self._fit_loss_range()
        self._fit_frontier_range()

    def _fit_loss_range(self) -> None:
        losses = _finite([mark.y for mark in (self.loss.others, self.loss.focus)])
        low, high = (losses.min(), losses.max()) if losses.size else (0.1, 1)
        top = float(f"{1.3 * high:.1g}")
        ticks = log_ticks(low, high)
        self.loss.set_range(self.loss.y_axis, ticks, top if high <= top < ticks[-1] else None)
        self.loss.draw_window(*self._window)

    def _fit_frontier_range(self) -> None:
        marks = (self.finals, self.frontier.others, self.frontier.focus, self.frontier.bands)
        losses = _finite([mark.y for mark in marks])
        low, high = (losses.min(), losses.max()) if losses.size else (0, 1)
        self.frontier.set_range(self.frontier.y_axis, round_ticks(low, high, most=6))
        sparsest = _finite([mark.x for mark in marks]).max(initial=0)
        reach = _nines(0.99) if sparsest <= _nines(0.9901) else max(_nines(0.999), sparsest)
        self.frontier.set_range(self.frontier.x_axis, np.round(_nines(np.array(_SPARSITY_TICKS))), round(reach))


def _finite(arrays: Sequence[Doubles]) -> Doubles:
    values: Doubles = np.concatenate([np.ravel(array) for array in arrays])
    return values[np.isfinite(values)]
