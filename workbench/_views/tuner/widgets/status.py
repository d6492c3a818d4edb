"""What the Tuner says: how far the chosen run or a study has come, notes, and the verdicts under the table."""

import html
from typing import Any

import ipywidgets

from workbench._progress.report_text import COMPILING, short_time
from workbench._runs.experiment import record_of
from workbench._training.log import history_columns
from workbench._views.palette import SERIES_COLORS
from workbench._views.tuner.jobs.studies import accept_offer
from workbench._views.tuner.model.findings import verdict_html, verdicts
from workbench._views.tuner.model.formatting import score_text, score_title
from workbench._views.tuner.model.notes import Note, notes_html
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState
from workbench._views.widget_tools import box, button, show, styled

_BLOCKED = Note("info", "A cell is waiting for the Tuner, so its controls cannot answer. Interrupt the kernel to stop.")


class Status:
    """The status line and notes in `widget`, above the table, and the verdicts in `remarks`, below it.

    `widget` keeps its height when a run is removed. The table's `order` menu lies in it, which saves a line.
    """

    def __init__(self, state: TunerState, order: Any) -> None:
        self._state = state
        self.headline = styled(ipywidgets.HTML(), "wb-status")
        self.notes = ipywidgets.HTML()
        self.offer = ipywidgets.HTML()
        self.remarks = ipywidgets.HTML()
        self.accept = button("", "", lambda: accept_offer(state), button_style="primary")
        self._offer_row = box("wb-row wb-offer", [self.offer, self.accept])
        self.widget = box("wb-column", [box("wb-row", [self.headline, order]), self.notes, self._offer_row])

    def draw(self) -> None:
        state = self._state
        is_blocked = state.is_waited_for and state.queue.working
        self.headline.value = _headline(state)
        self.notes.value = notes_html([*state.notes, *[_BLOCKED] * is_blocked])
        show(self._offer_row, state.offer is not None)
        if state.offer is not None:
            self.offer.value = notes_html([Note("info", state.offer.text)])
            self.accept.description = state.offer.button
        verdict_notes = "".join(
            f'<div class="wb-note mathjax_ignore">{verdict_html(*verdict)}</div>' for verdict in verdicts(state)
        )
        self.remarks.value = notes_html(_problems(state)) + verdict_notes


def _problems(state: TunerState) -> list[Note]:
    """The error and the warnings of the chosen run, and the error of a baseline that has failed."""
    chosen = state.runs.chosen
    notes = []
    for entry in dict.fromkeys(filter(None, [chosen, state.runs.dense])):
        if entry.result is not None and (error := record_of(entry.run).task.error) is not None:
            notes.append(Note("error", f"{entry.label} failed. {type(error).__name__}: {error}"))
    if chosen is not None and chosen.result is not None:
        unshown = [text for text in record_of(chosen.run).warnings if text not in state.preview.warnings]
        notes += [Note("warning", f"{chosen.label}: {text}") for text in unshown]
    return notes


def _headline(state: TunerState) -> str:
    activity = state.activity
    entry = state.runs.chosen
    if activity.title:
        report = activity.study
        hint = f"{report.runs_done} of {report.runs} runs" if report else ""
        hint += f", {short_time(report.seconds_left)} left" if report and report.seconds_left else ""
        return _progress(activity.title, hint, report.runs_done / report.runs if report else 0, SERIES_COLORS[0], "")
    if entry is None:
        hint = "Move a control, or press Train." if state.train_on_change else "Press Train."
        return _progress("", "" if state.queue.working else hint, 0, SERIES_COLORS[0], "")
    facts = COMPILING if activity.is_compiling else _latest_scores(state, entry)
    if other := next((each for each in state.runs.entries if each.result is None and each is not entry), None):
        facts += f"; meanwhile {other.label} trains, {_share(other):.0%} done"
    return _progress(entry.label, _run_status(state, entry), _share(entry), entry.color, facts.removeprefix("; "))


def _share(entry: Entry) -> float:
    return entry.run.step / entry.run.experiment.total_steps


def _run_status(state: TunerState, entry: Entry) -> str:
    run = entry.run
    steps = entry.run.experiment.steps
    batch = state.activity.batch
    total = run.experiment.total_steps
    if entry.metrics:
        text = f"finished its {total:,} steps"
    else:
        text = f"{'training,' if entry.result is None else run.status} at step {run.step:,} of {total:,}"
    # The very first batch is timed with the loading of the kernels, and would promise a wait of minutes.
    if entry.result is None and batch is not None and (batch.superbatch, batch.batches_done) > (1, 1):
        text += f", {short_time((total - run.step) * steps.batch_size / batch.samples_per_second)} left"
    if entry.resumed_at is not None:
        return f"{text}; resumed at step {entry.resumed_at:,}"
    source = next((other for other in state.runs.entries if other.number == entry.source), None)
    return f"{text}; shares its first {run.reused_steps:,} steps with {source.label}" if source else text


def _latest_scores(state: TunerState, entry: Entry) -> str:
    record = record_of(entry.run)
    if entry.is_fitted and entry.metrics:
        return ""  # Its row has the scores of its verdict, which its last superbatch would contradict.
    if not (log := record.log).superbatches:
        return ""
    row = {name: float(column[0]) for name, column in history_columns(record.setup, log, log.superbatches - 1).items()}
    scores = (f"{score_title(name)} {score_text(name, row[name])}" for name in state.objective.scores)
    done = f"After superbatch {log.superbatches}/{record.setup.steps.superbatches}"
    return f"{done}: {', '.join(scores)}, sparsity {row['sparsity']:.1%}"


def _progress(title: str, hint: str, share: float, color: str, facts: str) -> str:
    return (
        f'<div class="wb-title mathjax_ignore" role="status">{html.escape(title)} <span>{html.escape(hint)}&nbsp;'
        f'</span></div><div class="wb-track" role="progressbar" aria-valuenow="{100 * share:.0f}">'
        f'<span style="width: {share:.1%}; background: {color}"></span></div>'
        f'<div class="wb-facts mathjax_ignore">{html.escape(facts)}&nbsp;</div>'
    )
