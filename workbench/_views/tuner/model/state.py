"""The Tuner without its widgets: all its state, and what a user can ask of it that trains nothing."""

import threading
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from workbench._device.budget import TIMES
from workbench._device.target import Target
from workbench._disk import PathLike
from workbench._forking import repair_after_fork
from workbench._notices import listed
from workbench._quant.bits import four_bit_layers
from workbench._runs.experiment import Experiment, setup_of, with_pruning
from workbench._training.backends.graph import GraphBackend
from workbench._views.tuner.model import run_list
from workbench._views.tuner.model.curves import SchedulePreview
from workbench._views.tuner.model.directory import Directory
from workbench._views.tuner.model.fits import relabelled
from workbench._views.tuner.model.forecast import Forecast
from workbench._views.tuner.model.job_queue import JobQueue
from workbench._views.tuner.model.notes import Activity, Note, Offer
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.run_list import Entry, RunList
from workbench._views.tuner.model.settings import Settings

_QUICK_RUN_SECONDS = 4
_MULTIPLIES_PER_SECOND = 4e10  # A cautious figure for two cores.
_STEP_OVERHEAD_SECONDS = 2e-5


def _is_quick(experiment: Experiment) -> bool:
    """Whether a run should be short enough to start on every change of a control."""
    setup = setup_of(experiment)
    if not isinstance(setup.backend, GraphBackend):
        return False  # Nothing is known of what a module's code costs.
    masks = setup.backend.start_masks()
    multiplies = sum(np.count_nonzero(masks[node.name]) * node.weight_uses for node in setup.backend.graph.weighted)
    step_seconds = 3 * multiplies * experiment.steps.batch_size / _MULTIPLIES_PER_SECOND + _STEP_OVERHEAD_SECONDS
    return bool(step_seconds * experiment.total_steps <= _QUICK_RUN_SECONDS)


def _default_x_axis(objective: Objective) -> str:
    return min(objective.limits, key=lambda name: name not in TIMES, default="sparsity")


class TunerState:
    """All that a Tuner knows. Jupyter's threads and the job queue's hold `lock` while they change it or draw it."""

    def __init__(
        self, experiment: Experiment, directory: PathLike | None, objective: Objective, *, foreground: bool
    ) -> None:
        self.lock = threading.RLock()
        repair_after_fork(self, lambda state: setattr(state, "lock", threading.RLock()))
        self.listener: Callable[[], None] = lambda: None
        self.queue = JobQueue(foreground=foreground, on_change=self.notify, view=self)
        self.objective = objective
        self.runs = RunList()
        self.activity = Activity()
        self.notes: list[Note] = []
        self._save_errors: WeakKeyDictionary[Entry, Note] = WeakKeyDictionary()
        self.file_note: Note | None = None
        self.offer: Offer | None = None
        self.is_waited_for = False
        self.train_on_change = _is_quick(experiment)
        self.order = "newest"
        self.x_axis = _default_x_axis(objective)
        self.zoom = 0
        """How often the main chart's range has been halved."""
        self._forecast = Forecast(experiment, self.runs, objective.target, objective.bits)
        self._controls_moved = False
        """Whether the controls have moved since the user last chose a run."""

        self.settings = Settings.suggested(experiment.total_steps)
        if experiment.pruning is None:
            experiment = experiment.replace(pruning=self.settings.pruning())
        assert experiment.pruning is not None
        self.settings = self.settings.matching(experiment.pruning)
        self.experiment = experiment
        self.preview = SchedulePreview.of(experiment)
        self.settings_error: str | None = None
        """Why the controls mean nothing as they stand. `experiment` is then their last position that did."""

        self._directory = None if directory is None else Directory(directory, experiment, self.runs, objective)
        if self._directory is not None:
            self.notes += self._directory.load()
            self.drop_surplus_runs()
        self.relabel_fits()

    def relabel_fits(self) -> None:
        """Call a fitted model "best fit" only if it was found for the present budget."""
        for entry in reversed(self.runs.entries):
            if entry.is_fitted and ((is_outdated := self.is_outdated(entry)) or entry.found_for):
                self.runs.rename(entry, relabelled(entry.label, is_outdated=is_outdated))

    def is_outdated(self, entry: Entry) -> bool:
        """Whether it was found for a budget or a processor other than this Tuner's, or no longer fits."""
        if entry.fit is None or not self.objective.limits:
            return False
        is_over = bool(entry.metrics) and not self.objective.fits(entry.metrics)
        then = entry.found_for or Target(prefer="speed")
        now = self.objective.target_for(entry.run.experiment)
        has_other_code = (then.core, then.prefer) != (now.core, now.prefer or "speed")
        has_other_clock = "milliseconds" in entry.fit.limits and then.mhz != now.mhz
        has_other_limits = entry.fit.limits not in ({}, self.objective.limits)
        return is_over or has_other_code or has_other_clock or has_other_limits or self._has_other_bits(entry)

    def _has_other_bits(self, entry: Entry) -> bool:
        setup = setup_of(entry.run.experiment)
        if self.objective.bits is None or not isinstance(setup.backend, GraphBackend):
            return False
        return four_bit_layers(setup.backend.graph, self.objective.bits) != setup.four_bit

    def bits_for(self, entry: Entry) -> int | None:
        """The width of a run's weights on the device. None means those that its network remembers.

        A fitted model keeps the bits that it was found with, because its scores were measured in them.
        """
        return None if entry.is_fitted else self.objective.bits

    def set_device(self, core: str, mhz: float | None, bits: int | None, limits: Mapping[str, float]) -> None:
        """Judge all runs by another device and budget. A ValueError leaves everything as it was."""
        with self.lock:
            old = self.objective
            new = self.objective = old.on_device(self.experiment, core, mhz, bits, limits)
            if (new.target, new.bits) != (old.target, old.bits):
                self._forecast = Forecast(self.experiment, self.runs, new.target, new.bits)
            for entry in (*self.runs.entries, *self.runs.removed):
                experiment = entry.run.experiment
                if entry.result and (new.target_for(experiment), new.bits) != (old.target_for(experiment), old.bits):
                    entry.result = entry.result.recounted(entry.run, entry.fit, new)
            if self.x_axis == _default_x_axis(old) or self.x_axis not in ("sparsity", *new.costs):
                self.x_axis = _default_x_axis(new)
            if self.order not in ("newest", *new.sort_columns):
                self.order = "newest"
            if new.chart_metric != old.chart_metric:
                self.zoom = 0
            self.relabel_fits()
            self.clear_file_problem()
            self.notify()

    def clear_file_problem(self) -> None:
        """Take away the error or the warning of the last file, now that the user has gone on to something else."""
        if self.file_note is not None and self.file_note.level != "info":
            self.file_note = None

    def demote_fits(self) -> None:
        """Free the labels of the fitted models for those of a new fit."""
        for entry in self.runs.entries:
            if entry.is_fitted:
                self.rename(entry, relabelled(entry.label, is_outdated=True))

    def notify(self) -> None:
        with self.lock:
            self.listener()

    def change(self, **attributes: object) -> None:
        with self.lock:
            vars(self).update(attributes)
            self.notify()

    @property
    def measured(self) -> Entry | None:
        """The finished run whose costs the panel shows, or None if it has only a forecast to show.

        That is the chosen run. With a budget, once the controls have moved, it is the run that has their settings.
        """
        chosen = self.runs.chosen
        has_forecast = self.objective.budget is not None and self.settings_error is None
        follows_controls = has_forecast and (self._controls_moved or chosen is None or not chosen.metrics)
        entry = self.runs.find(self.experiment.pruning) if follows_controls else chosen
        return entry if entry is not None and entry.metrics else None

    @property
    def planned_costs(self) -> dict[str, float]:
        """The forecast costs of the controls' settings, while no run is `measured`.

        Without a budget they are not worth their time on every move of a slider, and are empty.
        """
        if self.objective.budget is None or self.settings_error is not None or self.measured is not None:
            return {}
        assert self.experiment.pruning is not None
        return self._forecast.costs(self.experiment.pruning, self.preview.final_sparsity)

    def restore(self, entry: Entry) -> None:
        """Put a run's settings in the controls."""
        with self.lock:
            if entry.pruning is None or entry.is_fitted:
                return
            if entry.lacks_criterion:
                self.add_note("warning", f"{entry.label} used a criterion of your own, which its file does not hold.")
            elif self.apply(self.settings.matching(entry.pruning)) and self.train_on_change:
                self.queue.drop_training()
            self.choose(entry)

    def adopt(self, experiment: Experiment) -> None:
        """Put a search's winner in the controls."""
        assert experiment.pruning is not None
        with self.lock:
            self.apply(self.settings.matching(experiment.pruning))
            self.notify()

    def apply(self, settings: Settings) -> bool:
        """Take new settings. Returns whether the controls now mean something else."""
        self.settings = settings
        self._controls_moved = True
        self.clear_file_problem()
        had_error = self.settings_error is not None
        try:
            pruning = settings.pruning()
            changed = pruning != self.experiment.pruning
            if changed:
                experiment = with_pruning(self.experiment, pruning)
                self.experiment = experiment
                self.preview = SchedulePreview.of(experiment)
        except ValueError as error:
            self.settings_error = str(error)
            return True
        self.settings_error = None
        return changed or had_error

    def waiting(self, is_waiting: bool) -> None:
        self.change(is_waited_for=is_waiting)

    def add_note(self, level: str, text: str) -> None:
        with self.lock:
            if Note(level, text) not in self.notes:
                self.notes = [*self.notes[-4:], Note(level, text)]
            self.notify()

    def choose(self, entry: Entry) -> None:
        with self.lock:
            if entry in self.runs.entries:
                self.runs.chosen = entry
                self._controls_moved = False
                self.clear_file_problem()
            self.notify()

    def toggle_pin(self, entry: Entry) -> None:
        with self.lock:
            entry.pinned = not entry.pinned
            self.save_entry(entry)

    def rename(self, entry: Entry, label: str) -> None:
        with self.lock:
            if label != entry.label:
                self.runs.rename(entry, label)
                self.save_entry(entry)

    def set_verdict(self, entry: Entry, button: str, verdict: str) -> None:
        with self.lock:
            entry.verdicts = entry.verdicts | {button: verdict}
            self.save_entry(entry)

    def remove(self, entry: Entry) -> None:
        """Remove a run. Its row stays, to undo this by, and so that a second click cannot fall on the row below."""
        with self.lock:
            if entry in self.runs.entries:
                if entry.result is None and self.queue.current is not None:
                    self.queue.current.cancel("stopped")
                self.runs.removed = [*self.runs.removed, entry]
                self._delete(entry)
                self.notify()

    def undo_removal(self, entry: Entry) -> None:
        with self.lock:
            if entry in self.runs.removed:
                self.runs.undo_removal(entry)
                self._controls_moved = False
                self.save_entry(entry)

    def drop_surplus_runs(self) -> None:
        """Drop the oldest runs beyond the limit, once runs were added. Their files stay."""
        self.runs.removed = []
        if dropped := self.runs.surplus():
            for entry in dropped:
                self.runs.remove(entry)
            note = (
                f"Dropped {listed(entry.label for entry in dropped)}; {self.runs.droppable()[0].label} is next. "
                f"Only the latest {run_list.MAX_UNPINNED} runs are kept, and those that you pin, rename or repeat."
            )
            self.add_note(
                "info", note if self._directory is None else f"{note} The directory still has every run's file."
            )

    def _delete(self, entry: Entry) -> None:
        self.runs.remove(entry)
        try:
            if self._directory is not None:
                self._directory.delete(entry)
        except (OSError, ValueError) as error:
            self.add_note("error", f"The file of {entry.label} could not be deleted: {error}")

    def save_entry(self, entry: Entry) -> None:
        """Show a change to an entry, and keep it in the directory if there is one."""
        with self.lock:
            self.notify()
            if self._directory is not None and entry.result is not None and entry in self.runs.entries:
                try:
                    self._directory.save(entry)
                except (OSError, ValueError) as error:
                    text = f"{entry.label} could not be kept in the directory: {error}"
                    self._save_errors[entry] = Note("error", text)
                    self.add_note("error", text)
                else:
                    if solved := self._save_errors.pop(entry, None):
                        self.change(notes=[note for note in self.notes if note != solved])
