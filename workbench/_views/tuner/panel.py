"""Lays the Tuner's widgets out, wires them to a TunerState, and redraws those that have fallen behind it."""

import html
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from workbench._training.experiment import record_of
from workbench._views.tuner import jobs
from workbench._views.tuner.charts import Charts
from workbench._views.tuner.controls import Controls, Handles
from workbench._views.tuner.jobs import REPEAT_SEEDS, SEARCH_TRIALS
from workbench._views.tuner.notes import Note
from workbench._views.tuner.script import script
from workbench._views.tuner.settings import uncontrolled
from workbench._views.tuner.state import TunerState
from workbench._views.tuner.status import Status, notes_html
from workbench._views.tuner.table import RunTable
from workbench._views.widget_tools import box, panel, show, styled


def chosen_script(state: TunerState) -> str:
    """The code for the chosen run; before there is one, for the controls' settings."""
    entry = state.runs.chosen
    if entry is None:
        return script(state.experiment)
    stopped = entry.result is not None and entry.run.status == "stopped"
    code = script(entry.run.experiment, until_step=entry.run.step if stopped else None)
    if record_of(entry.run).other_rule is None:
        return code
    chosen = record_of(entry.run).chosen_by_rule
    return f"# Another release chose this run's {chosen}s. These are its settings, but the result will differ.\n{code}"


def _button(description: str, tooltip: str, action: Callable[[], None], **options: Any) -> Any:
    button = ipywidgets.Button(description=description, tooltip=tooltip, **options)
    button.on_click(lambda _: action())
    return button


class Panel:
    def __init__(self, state: TunerState) -> None:
        self._state = state
        self._drawn: dict[str, object] = {}
        total_steps, foreground = state.experiment.total_steps, state.queue.foreground
        self.controls = Controls(total_steps, partial(jobs.move, state), continuous=not foreground)
        self.charts = Charts(total_steps, state.choose)
        self.handles = Handles(self.charts.schedule, total_steps, self._handle_moved)
        self.status = Status(state)
        self.table = RunTable(state)
        self.warnings = ipywidgets.HTML()
        self.code = styled(ipywidgets.HTML(), "wb-code")
        self._code_title = ipywidgets.HTML()
        self.path = styled(ipywidgets.Text(), "wb-path")
        self.train_on_change = ipywidgets.Checkbox(state.train_on_change, description="train on change", indent=False)
        self.train_on_change.observe(self._switch_train_on_change, "value")
        self.buttons = self._make_buttons()
        show(self.buttons["stop"], not foreground)  # A busy kernel would not hear it; Interrupt stops instead.

        def row(css_class: str, *names: str) -> Any:
            return box(f"wb-row {css_class}", [self.buttons[name] for name in names])

        actions = [row("wb-buttons", "train", "stop"), row("wb-buttons", "repeat", "find_best")]
        actions[0].children += (self.train_on_change,)
        left = box("wb-controls", [self.controls.widget, *actions, self.warnings])
        saving = [self._code_title, self.path, self.buttons["save_run"], self.buttons["save_network"]]
        self.widget = panel(
            [
                box("wb-board", [left, *self.charts.widgets]),
                self.status.widget,
                self.table.widget,
                box("wb-column", [box("wb-row", saving), self.code]),
            ]
        ).add_class("wb-tuner")
        state.listener = self.draw
        state.notify()

    def _make_buttons(self) -> dict[str, Any]:
        state = self._state
        return {
            "train": _button(
                "Train", "Train these settings", partial(jobs.train, state), icon="play", button_style="primary"
            ),
            "stop": _button("Stop", "Stop; Train carries on from there", state.queue.stop, icon="stop"),
            "repeat": _button(
                f"Repeat on {REPEAT_SEEDS} seeds", "Is the chosen run's result luck?", partial(jobs.repeat, state)
            ),
            "find_best": _button(
                "Find the best", f"Try {SEARCH_TRIALS} schedules at this sparsity", partial(jobs.find_best, state)
            ),
            "save_run": _button("Save run", "For wb.load_run", lambda: state.save_chosen(self.path.value)),
            "save_network": _button(
                "Save network", "For wb.load_network", lambda: state.save_chosen(self.path.value, network=True)
            ),
        }

    def _switch_train_on_change(self, change: Any) -> None:
        self._state.train_on_change = change["new"]
        self._state.notify()

    def _handle_moved(self, **changes: Any) -> None:
        self._drawn.pop("handles", None)  # It may have been dropped between two positions, or off the chart.
        jobs.move(self._state, **changes)

    def _is_stale(self, part: str, shown: object) -> bool:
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
        job, chosen = state.queue.current, state.runs.chosen
        blocked = state.refusal is not None or (job is not None and job.kind != "train")
        for name in ("train", "repeat", "find_best"):
            self.buttons[name].disabled = blocked
        self.buttons["stop"].disabled = not state.queue.working or state.is_waited_for
        for name in ("save_run", "save_network"):
            self.buttons[name].disabled = chosen is None or chosen.result is None

    def _draw_settings(self) -> None:
        state, pruning = self._state, self._state.experiment.pruning
        assert pruning is not None
        self.charts.draw_plan(state.plan, pruning.schedule)
        self.controls.draw(state.settings)
        notes = [Note("warning", text) for text in state.plan.warnings]
        if state.refusal is not None:
            notes = [Note("error", state.refusal)]
        if kept := uncontrolled(pruning):
            notes.append(Note("info", f"Also set: {'; '.join(kept)}."))
        self.warnings.value = notes_html(notes)

    def _draw_runs(self) -> None:
        state = self._state
        entries, chosen = state.runs.entries, state.runs.chosen
        # The baseline trains after the answer is in, and must not push it out of sight.
        focus = next((entry for entry in entries if entry.result is None and entry.number), chosen)
        shown = [(entry, entry.label, entry.pinned, entry.result, entry.repeats) for entry in entries], chosen, focus
        if self._is_stale("table", (shown, self.table.order.value)):
            self.table.draw()
        if changed := self._is_stale("runs", shown):
            self.charts.draw_ended(entries, focus)
        if self._is_stale("focus", focus and focus.run.step) or changed:
            self.charts.draw_focus(focus)
        if self._is_stale("code", chosen or state.experiment) or changed:
            self.code.value = f"<pre>{html.escape(chosen_script(state))}</pre>"
            subject = html.escape(chosen.label) if chosen else "these settings"
            self._code_title.value = f'<div class="wb-title">Code for {subject}</div>'
            self.path.placeholder = state.suggested_file_name()
