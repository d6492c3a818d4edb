"""Lays the Tuner's widgets out, wires them to a TunerState, and redraws those that have fallen behind it."""

import html
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from workbench._views.tuner.jobs import files, single_run, studies
from workbench._views.tuner.model.curves import Curves
from workbench._views.tuner.model.findings import chosen_script
from workbench._views.tuner.model.notes import Note, notes_html
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.settings import hidden_settings
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.model.trade_off import path_of, scene_of
from workbench._views.tuner.widgets.charts import Charts
from workbench._views.tuner.widgets.controls import Controls, Handles
from workbench._views.tuner.widgets.device import Device
from workbench._views.tuner.widgets.notebook_output import NotebookOutput
from workbench._views.tuner.widgets.status import Status
from workbench._views.tuner.widgets.table import RunTable
from workbench._views.tuner.widgets.trade_off_chart import TradeOffChart
from workbench._views.widget_tools import Fold, box, button, close_all, panel, set_lines, show, styled

DOUBLE_CLICK_SECONDS = 0.7
_EXPORTS = ("export", "library")


class Panel:
    def __init__(self, state: TunerState) -> None:
        self._state = state
        self._drawn: dict[str, object] = {}
        self._last_click: tuple[object, float] = (None, -math.inf)
        total_steps = state.experiment.total_steps
        foreground = state.queue.foreground
        self.output = NotebookOutput(state)
        self.controls = Controls(total_steps, partial(single_run.move, state), continuous=not foreground)
        self.charts = Charts(total_steps)
        self.trade_off = TradeOffChart(state)
        self.handles = Handles(self.charts.schedule, total_steps, self._handle_moved)
        self.table = RunTable(state)
        self.status = Status(state, self.table.order)
        self.warnings = ipywidgets.HTML()
        self.file_note = ipywidgets.HTML()
        self.code = styled(ipywidgets.HTML(), "wb-code")
        self._code_title = ipywidgets.HTML()
        self.path = styled(ipywidgets.Text(), "wb-path")
        self.path.observe(self._path_edited, "value")
        self.train_on_change = ipywidgets.Checkbox(state.train_on_change, description="train on change", indent=False)
        self.train_on_change.observe(lambda change: state.change(train_on_change=change["new"]), "value")
        self.buttons = buttons = self._make_buttons()
        show(buttons["stop"], not foreground)  # A busy kernel would not hear it; Interrupt stops instead.
        for name in _EXPORTS:
            show(buttons[name], state.objective.has_footprint)
        self.device = Device(state, buttons["fit"])

        training = box("wb-row wb-buttons", [buttons["train"], buttons["stop"], self.train_on_change])
        studying = box("wb-row wb-buttons", [buttons["repeat"], buttons["find_best"]])
        schedule = [self.controls.widget, self.charts.schedule.widget]
        asking = box("wb-controls", [*schedule, training, studying, self.controls.fold.toggle])
        answering = box("wb-answer", [self.trade_off.widget, self.device.widget])
        saving = box("wb-row", [self._code_title, self.path, buttons["save_run"], buttons["save_network"]])
        self.fold = Fold("Code and files", [saving, self.code])
        self.fold.toggle.observe(lambda _: state.notify(), "value")
        parts = [
            self.output.notice,
            box("wb-board", [asking, answering]),
            self.controls.fold.content,
            self.warnings,
            self.status.widget,
            self.table.widget,
            styled(self.status.remarks, "wb-remarks"),
            box("wb-row wb-leaving", [self.fold.toggle, buttons["export"], buttons["library"], buttons["report"]]),
            self.file_note,
            self.fold.content,
            box("wb-details", self.charts.details),
        ]
        self.widget = panel(parts).add_class("wb-tuner")
        state.listener = self.draw
        state.notify()

    def _make_buttons(self) -> dict[str, Any]:
        state = self._state
        seeds = studies.REPEAT_SEEDS
        actions: dict[str, tuple[str, str, Callable[[TunerState], None]]] = {
            "repeat": (f"Repeat on {seeds} seeds", "Is the chosen run's result luck?", studies.repeat),
            "find_best": ("Find the best", "Try other schedules at this sparsity", studies.find_best),
            "fit": ("Fit the budget", "Find the best model that fits, and the best dense one", studies.fit_budget),
            "export": ("Export C", "Write the chosen run as C, and score it in integers", files.export_c),
            "library": ("Export library", "The same, for Arduino, PlatformIO or CMake", files.export_library),
            "report": ("Save report", "Write the table, the chart and the verdicts as one page", files.save_report),
            "save_run": ("Save run", "For wb.load_run", lambda state: files.save_chosen(state, self.path.value)),
            "save_network": (
                "Save network",
                "Write the network; a name that ends in .onnx or .pt gives that format",
                lambda state: files.save_chosen(state, self.path.value, network=True),
            ),
        }
        return {
            **{name: button(text, tip, partial(self._click, action)) for name, (text, tip, action) in actions.items()},
            "train": button(
                "Train", "Train these settings", partial(single_run.train, state), icon="play", button_style="primary"
            ),
            "stop": button("Stop", "Stop; Train carries on from there", state.queue.stop, icon="stop"),
        }

    def _click(self, action: Callable[[TunerState], None]) -> None:
        """Do a button's action, unless this is the second half of a double click.

        The time counts from the end of the first action, since a busy kernel hears the second click only then.
        """
        request = (action, self._state.runs.chosen, self._state.objective, self.path.value)
        last_request, last_time = self._last_click
        if request == last_request and time.monotonic() - last_time < DOUBLE_CLICK_SECONDS:
            return
        try:
            action(self._state)
        finally:
            self._last_click = (action, self._state.runs.chosen, *request[2:]), time.monotonic()

    def _path_edited(self, _: Any) -> None:
        self._state.clear_file_problem()
        self._state.notify()

    def close(self) -> None:
        self.output.update()
        self.output.forget()
        close_all(self.widget)

    def _handle_moved(self, **changes: Any) -> None:
        self._drawn.pop("handles", None)  # It may have been dropped between two positions, or off the chart.
        single_run.move(self._state, **changes)

    def _is_stale(self, part: str, shown: object) -> bool:
        """Whether a part must be redrawn, because what it shows has changed since the last call."""
        stale = part not in self._drawn or self._drawn[part] != shown
        self._drawn[part] = shown
        return stale

    def draw(self) -> None:
        state = self._state
        if self._is_stale("settings", state.settings):
            self._draw_settings()
        if self._is_stale("handles", state.settings):
            self.handles.draw(state.settings)
        self._draw_runs()
        self.status.draw()
        self.file_note.value = notes_html(filter(None, [state.file_note]))
        job = state.queue.current
        chosen = state.runs.chosen
        is_studying = job is not None and job.kind != "train"
        for name in ("train", "repeat", "find_best", "fit"):
            self.buttons[name].disabled = is_studying or state.settings_error is not None
        if self._is_stale("device controls", (state.objective, is_studying)):
            self.device.draw_controls(is_locked=is_studying)
        self.status.accept.disabled = is_studying
        self.buttons["stop"].disabled = not state.queue.working or state.is_waited_for
        for name in _EXPORTS:
            self.buttons[name].disabled = state.queue.working or chosen is None or not chosen.metrics
        if self.fold.toggle.value:
            self._draw_code(chosen)
        self._draw_findings()

    def _draw_settings(self) -> None:
        state = self._state
        pruning = state.experiment.pruning
        assert pruning is not None
        self.charts.draw_preview(state.preview, pruning.schedule)
        self.controls.draw(state.settings)
        notes = [Note("warning", text) for text in state.preview.warnings]
        if state.settings_error is not None:
            notes = [Note("error", state.settings_error)]
        if hidden := hidden_settings(pruning):
            notes.append(Note("info", f"Also set: {'; '.join(hidden)}."))
        self.warnings.value = notes_html(notes)

    def _draw_runs(self) -> None:
        state = self._state
        entries = state.runs.entries
        chosen = state.runs.chosen
        # The baseline trains after the user's run, and must not push it out of sight.
        focus = next((entry for entry in entries if entry.result is None and entry.number), chosen)
        shown = [_display_key(entry) for entry in entries], chosen, focus, state.objective
        if self._is_stale("table", (shown, state.runs.removed, state.order)):
            self.table.draw()
        if changed := self._is_stale("runs", shown):
            self.charts.draw_ended(entries, focus)
            self.trade_off.update_tooltips()
        planned = state.planned_costs
        if self._is_stale("scene", (shown, state.x_axis, state.zoom, planned, state.measured)):
            self.trade_off.draw(scene_of(state))
            self.device.draw(planned)
            changed = True
        if self._is_stale("focus", focus and focus.run.step) or changed:
            self._draw_focus(focus)

    def _draw_code(self, chosen: Entry | None) -> None:
        state = self._state
        if self._is_stale("code", ((chosen and _display_key(chosen)) or state.experiment, state.objective)):
            self.code.value = f"<pre>{html.escape(chosen_script(state))}</pre>"
            subject = html.escape(chosen.label) if chosen else "these settings"
            self._code_title.value = f'<div class="wb-title mathjax_ignore">Code for {subject}</div>'
            self.path.placeholder = files.suggested_name(chosen)
            for name in ("save_run", "save_network"):
                self.buttons[name].disabled = chosen is None or chosen.result is None

    def _draw_focus(self, focus: Entry | None) -> None:
        """Draw the run that trains now, or else the chosen one."""
        state = self._state
        curves = None if focus is None else focus.result.curves if focus.result else Curves.of(focus.run)
        self.charts.draw_focus(focus, curves)
        paths = [path_of(state, focus, curves)] if focus and curves else []
        set_lines(self.trade_off.focus, paths, colors=[focus.color] if focus else [])
        if paths and paths[0].size and not any(entry.metrics for entry in state.runs.entries):
            self.trade_off.draw_axes(scene_of(state, paths[0]))

    def _draw_findings(self) -> None:
        """Update the saved findings, but not while the chosen run trains: the browser has enough to do."""
        state = self._state
        chosen = state.runs.chosen
        ended = [(_display_key(entry), entry.verdicts) for entry in state.runs.entries if entry.result is not None]
        shown = ended, chosen, state.order, state.x_axis, state.zoom, state.offer, state.objective
        if (chosen is None or chosen.result is not None) and self._is_stale("findings", shown):
            self.output.update()


def _display_key(entry: Entry) -> tuple[object, ...]:
    return entry, entry.label, entry.pinned, entry.result, entry.repeats
