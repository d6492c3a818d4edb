"""The line that says what the Tuner is doing, its progress, and its notes."""

import html
from collections.abc import Iterable

import ipywidgets

from workbench._studies.progress import StudyReport
from workbench._views.palette import SERIES_COLORS
from workbench._views.progress_widget import ProgressPanel
from workbench._views.report_text import short_time
from workbench._views.tuner.notes import Activity, Note
from workbench._views.tuner.state import TunerState
from workbench._views.widget_tools import box, show, styled

_BLOCKED = Note("info", "A cell is waiting for the Tuner, so its controls cannot answer. Interrupt the kernel to stop.")


def notes_html(notes: Iterable[Note]) -> str:
    return "".join(f'<div class="wb-note wb-{note.level}">{html.escape(note.text)}</div>' for note in notes)


class Status:
    def __init__(self, state: TunerState) -> None:
        self._state = state
        self.headline = styled(ipywidgets.HTML(), "wb-status")
        self.notes = ipywidgets.HTML()
        self._progress = ProgressPanel()
        self._drawn: object = None
        self.widget = box("wb-column", [self.headline, self._progress.widget, self.notes])

    def draw(self) -> None:
        state, activity = self._state, self._state.activity
        is_blocked = state.is_waited_for and state.queue.working
        self.notes.value = notes_html([*state.notes, *[_BLOCKED] * is_blocked])
        show(self._progress.widget, activity.study is None)
        if activity.study is not None:
            self.headline.value = _study_html(activity.detail, activity.study, running=state.queue.working)
            return
        if activity.entry is not None:
            title, hint = activity.entry.label, activity.detail
        else:
            title, hint = "", "Move a control, or press Train." if state.train_on_change else "Press Train."
        hint = "" if state.queue.working and activity.entry is None else hint
        self.headline.value = f'<div class="wb-title">{html.escape(title)} <span>{html.escape(hint)}&nbsp;</span></div>'
        self._draw_progress(activity)

    def _draw_progress(self, activity: Activity) -> None:
        entry = activity.entry
        ending = entry.run.status if entry is not None and entry.result is not None else None
        reports = [report for report in (activity.superbatch, activity.batch) if report is not None]
        shown = (activity, reports, activity.is_compiling, ending)
        if shown == self._drawn:
            return
        self._drawn = shown
        with self._progress.widget.children[0].hold_sync():
            self._progress.reset(0 if entry is None else entry.run.experiment.steps.superbatches)
            for report in reports:
                self._progress(report)
            if ending is not None:
                self._progress.close(ending)
            elif activity.is_compiling:
                self._progress.compiling()


def _study_html(title: str, report: StudyReport, *, running: bool) -> str:
    hint = f"{report.runs_done} of {report.runs} runs"
    if running and report.seconds_left:
        hint += f", {short_time(report.seconds_left)} left"
    bar = f'<span style="width: {report.runs_done / report.runs:.1%}; background: {SERIES_COLORS[0]}"></span>'
    return f'<div class="wb-title">{html.escape(title)} <span>{hint}</span></div><div class="wb-track">{bar}</div>'
