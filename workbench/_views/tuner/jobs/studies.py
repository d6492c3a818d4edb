"""The Tuner's three studies: a repeat on several seeds, a search for a schedule, and a fit to the budget."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.plan import Label
from workbench._studies.search import search
from workbench._studies.shrink.result import conclusion_in_prose, winners_of
from workbench._studies.shrink.search import shrink
from workbench._studies.shrink.verdict import size_in_words
from workbench._studies.study import Handle, conclusion_of, study_of
from workbench._studies.sweep import comparison_of, sweep
from workbench._training.torch_model import TorchModel
from workbench._views.tuner.jobs.single_run import submit, train_baseline, train_fitted, train_with_baseline
from workbench._views.tuner.model.curves import Repeats
from workbench._views.tuner.model.fits import BEST, FIT_BUTTON, NARROW, Fit
from workbench._views.tuner.model.job_queue import TunerJob
from workbench._views.tuner.model.notes import Activity, Offer, Quiet, UserError
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.script import search_to_json
from workbench._views.tuner.model.settings import Settings, describe
from workbench._views.tuner.model.state import TunerState

REPEAT_SEEDS = 5
SEARCH_TRIALS = 20
SEARCH_SEEDS = 2
FIT_TRIALS = 24
_Study = TypeVar("_Study", bound=Handle)


def repeat(state: TunerState) -> None:
    """Repeat the chosen run on several seeds; with none chosen, or only the baseline, the controls' settings."""
    chosen = state.runs.chosen
    is_usable = chosen is not None and chosen.number and not chosen.lacks_criterion
    submit(state, "study", partial(_repeat, state, state.experiment, chosen if is_usable else None))


def find_best(state: TunerState) -> None:
    submit(state, "study", partial(_find_best, state, state.experiment, state.settings))


def fit_budget(state: TunerState) -> None:
    submit(state, "study", partial(_fit_budget, state, state.experiment))


def accept_offer(state: TunerState) -> None:
    if (offer := state.offer) is not None:
        state.offer = None
        offer.accept()


def _repeat(state: TunerState, base: Experiment, entry: Entry | None, job: TunerJob) -> None:
    if entry is not None and entry.is_fitted:
        train_baseline(state, base, job)
    else:
        entry = train_with_baseline(state, entry.run.experiment if entry else base, job)
    if job.cancelled or (dense := state.runs.dense) is None or entry.run.status != "finished":
        return
    # The study's warnings name its variants, so they get the labels that the table shows.
    entries: dict[Label, Entry] = {dense.label: dense, entry.label: entry}
    baseline, chosen = entries
    variants = {baseline: None, chosen: entry.run.experiment if entry.is_fitted else entry.pruning}
    study = sweep(base, variants, seeds=REPEAT_SEEDS, progress=Quiet(), background=True)
    if not _follow(state, job, study, f"Repeating {entry.label} and the baseline on {REPEAT_SEEDS} seeds"):
        state.add_note("info", "The repeat was stopped before it had a verdict.")
        return
    for label, repeated in entries.items():
        runs = [run for (name, _), run in study.runs.items() if name == label and run.status == "finished"]
        if len(runs) >= 2 and not repeated.is_fitted:  # A fitted model's row is scored on other samples.
            repeated.repeats = Repeats.of(runs)
    state.save_entry(dense)
    metric = state.objective.metric or f"val_{next(iter(setup_of(base).metrics), 'loss')}"
    verdict = comparison_of(study, chosen, baseline, metric, ("It", "the dense baseline"))
    state.set_verdict(entry, "Repeat", study_of(study).with_messages(verdict))


def _find_best(state: TunerState, experiment: Experiment, settings: Settings, job: TunerJob) -> None:
    assert experiment.pruning is not None
    schedule = experiment.pruning.schedule
    steps = experiment.total_steps
    if schedule.final_sparsity == 0:
        raise UserError("At 0% nothing is pruned, so all schedules are alike. Raise the final sparsity first.")
    if schedule.end_step > steps:
        raise UserError(f"The schedule ends after the run's {steps:,} steps. Move its end earlier first.")
    options = {"trials": SEARCH_TRIALS, "seeds": SEARCH_SEEDS, "metric": state.objective.chart_metric}
    study = _start_study(state, search, experiment, **options)
    has_finished = _follow(state, job, study, f"Trying {SEARCH_TRIALS} schedules")
    tried = int((study.table["status"] == "finished").sum())
    best = study.best
    if not tried:
        state.add_note(
            "info", f"The search {'ended' if has_finished else 'was stopped'} before any trial had finished."
        )
        for message in study_of(study).messages:
            state.add_note("warning", message)
        return
    verdict = f"{tried} schedules were tried, starting from {describe(experiment.pruning)}.\n{conclusion_of(study)}"

    def record(job: TunerJob) -> None:
        state.set_verdict(train_with_baseline(state, best, job), "Find the best", verdict)

    def accept() -> None:
        state.adopt(best)
        submit(state, "study", record)

    if not has_finished:
        text = f"The search was stopped after {tried} of {SEARCH_TRIALS} trials. Best so far: {describe(best.pruning)}."
        state.change(offer=Offer(text, "Use it", accept))
        return
    with state.lock:
        if state.settings == settings:
            state.adopt(best)
        else:
            text = f"You moved the controls meanwhile, so they were left alone. The winner: {describe(best.pruning)}."
            state.offer = Offer(text, "Use it", accept)
    record(job)


def _fit_budget(state: TunerState, experiment: Experiment, job: TunerJob) -> None:
    if isinstance(experiment.model, TorchModel):
        raise UserError("A TorchModel cannot be made narrower. Import the module with wb.interop.from_torch.")
    objective = state.objective
    if (budget := objective.budget) is None:
        raise UserError("There is no budget to fit. Type a limit beside one of the bars first.")
    options = {"trials": FIT_TRIALS, "metric": objective.metric, "bits": objective.bits}
    found = _start_study(state, shrink, experiment, budget, **options)
    has_finished = _follow(state, job, found, "Fitting the budget")
    winners = winners_of(found)
    verdict = conclusion_in_prose(found)

    def add(name: str, job: TunerJob) -> Entry:
        winner = winners[name]
        label = NARROW if winner.experiment.pruning is None else BEST
        call = search_to_json(experiment, budget, name, **options) if has_finished else {}
        fit = Fit(objective.limits, winner.scores, winner.original, winner.samples, call)
        return train_fitted(state, winner.experiment, label, fit, job)

    def record(job: TunerJob) -> None:
        state.demote_fits()
        if "narrow" in winners and winners["best"].experiment.pruning is not None:
            add("narrow", job)
        if not job.cancelled:
            entry = add("best", job)
            state.set_verdict(entry, FIT_BUTTON, "\n".join([verdict, *_before_compaction(entry)]))
        if state.objective != objective:  # An offer may be taken up after the budget has changed.
            state.relabel_fits()
        train_baseline(state, experiment, job)

    if "best" not in winners:
        state.add_note("warning", verdict if has_finished else "The fit was stopped before any trial had fitted.")
    elif has_finished:
        record(job)
    else:
        text = f"The fit was stopped after {len(found.table)} trials. {verdict}"
        state.change(offer=Offer(text, "Add it", partial(submit, state, "study", record)))


def _before_compaction(entry: Entry) -> list[str]:
    """A remark for a run whose network is larger than the compacted one that the verdict of `shrink` counts."""
    network = entry.run.network
    trained = size_in_words(network)
    compacted = size_in_words(network.compact())
    if not entry.metrics or trained == compacted:
        return []
    return [
        f"Its row and its saved network are as it trained: {trained}, {network.sparsity:.1%} sparse. "
        f"The export and compact() drop the channels that no longer matter, which leaves {compacted}."
    ]


def _start_study(state: TunerState, start: Callable[..., _Study], *arguments: object, **options: object) -> _Study:
    state.change(offer=None, activity=Activity(title="Preparing"))
    try:
        return start(*arguments, **options, progress=Quiet(), background=True)
    except (ImportError, ValueError) as error:
        raise UserError(f"{str(error)[0].upper()}{str(error)[1:]}") from error


def _follow(state: TunerState, job: TunerJob, handle: Handle, title: str) -> bool:
    """Show a study's progress until it ends. True if it finished."""
    study = study_of(handle)

    def frame() -> None:
        state.change(activity=Activity(title=title, study=study.tally.report))

    frame()
    job.follow(study.task, frame)
    state.activity = Activity()
    if study.task.error is not None:
        raise study.task.error
    return study.status == "finished"
