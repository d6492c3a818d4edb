"""The runs that a Tuner holds, with their labels, colours, pins, metrics and verdicts."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from workbench._device.budget import live_counts
from workbench._device.target import Target
from workbench._network.network import Network
from workbench._pruning.criteria import MissingCriterion
from workbench._pruning.pruning import Pruning
from workbench._runs.experiment import Run, record_of, setup_of
from workbench._studies.plan import score_columns
from workbench._views.palette import NEUTRAL_COLOR, RUN_COLORS, SERIES_COLORS
from workbench._views.tuner.model.curves import Curves, Repeats
from workbench._views.tuner.model.fits import Fit
from workbench._views.tuner.model.objective import Objective, device_costs

MAX_UNPINNED = 30
# Snapshots outweigh the rest of a run several times, and the runs used last are the ones that get branched.
MAX_WITH_SNAPSHOTS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class RunSummary:
    """A run's curves and final metrics, worked out once when it ends."""

    curves: Curves
    metrics: dict[str, float]
    """The run's sparsity, its scores, and the costs that are known. Empty unless it finished."""

    @classmethod
    def of(cls, run: Run, fit: Fit | None, objective: Objective) -> "RunSummary":
        curves = Curves.of(run)
        if run.status != "finished":
            return cls(curves, {})
        metrics = {name: float(curves.history[name][-1]) for name in ("sparsity", *score_columns([run.experiment]))}
        summary = cls(curves, metrics | _costs_of(run, fit, objective))
        return summary if fit is None else summary.with_int8_scores(run.network, fit)

    def recounted(self, run: Run, fit: Fit | None, objective: Objective) -> "RunSummary":
        """The summary with the run's footprint on another device."""
        if not self.metrics:
            return self
        kept = {name: value for name, value in self.metrics.items() if name != "milliseconds"}
        footprint = {name: cost for name, cost in _costs_of(run, fit, objective).items() if name != "multiplies"}
        return RunSummary(self.curves, kept | footprint)

    def with_int8_scores(self, network: Network, fit: Fit) -> "RunSummary":
        """The summary with the numbers that `shrink` gave. A run's own sparsity leaves out layers that stay dense."""
        scores = {name: fit.scores.get(name, math.nan) for name in self.metrics if name.startswith("val_")}
        deployed = {"sparsity": network.sparsity, "multiplies": live_counts(network.compact())["multiplies"]}
        steps, sparsities = self.curves.sparsity_by_step
        by_step = np.array([steps, sparsities * network.sparsity / (self.metrics["sparsity"] or 1)])
        curves = dataclasses.replace(self.curves, sparsity_by_step=by_step)
        return RunSummary(curves, self.metrics | deployed | (scores if fit.scores else {}))


def _costs_of(run: Run, fit: Fit | None, objective: Objective) -> dict[str, float]:
    if (costs := record_of(run).costs) is None:
        return {}
    return device_costs(costs, objective.target_for(run.experiment), objective.bits if fit is None else None)


@dataclasses.dataclass(eq=False)
class Entry:
    """A run and what the Tuner knows of it. Number 0 is the dense baseline."""

    number: int
    label: str
    run: Run
    fit: Fit | None = None
    """Set if it was found for a budget, and so differs from the Tuner's experiment in more than its pruning."""
    pinned: bool = False
    result: RunSummary | None = None  # None while it trains.
    repeats: Repeats | None = None
    verdicts: dict[str, str] = dataclasses.field(default_factory=dict)
    """The verdicts of studies, by the button that gave each. They name no run, since labels change."""
    file_name: str | None = None
    source: int | None = None
    """The number of the run that it branched from."""
    resumed_at: int | None = None

    @property
    def is_fitted(self) -> bool:
        return self.fit is not None

    @property
    def found_for(self) -> Target | None:
        """The target that a fitted model was found for. It is None for one from a release that had no targets."""
        return setup_of(self.run.experiment).target

    @property
    def pruning(self) -> Pruning | None:
        return self.run.experiment.pruning

    @property
    def metrics(self) -> dict[str, float]:
        return self.result.metrics if self.result else {}

    @property
    def lacks_criterion(self) -> bool:
        """Whether it was pruned with a user's function, and then read from a file, which cannot hold one."""
        return self.pruning is not None and isinstance(self.pruning.criterion, MissingCriterion)

    @property
    def is_repeatable(self) -> bool:
        """Whether training its settings now is known to give this very run, so that it can be reused."""
        return not self.lacks_criterion and record_of(self.run).provenance.other_choice is None

    @property
    def is_kept(self) -> bool:
        """Whether the user has shown any interest in it."""
        return self.pinned or self.label != f"run {self.number}" or bool(self.repeats or self.verdicts)

    @property
    def color(self) -> str:
        return SERIES_COLORS[(self.number - 1) % len(SERIES_COLORS)] if self.number else NEUTRAL_COLOR


class RunList:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.removed: list[Entry] = []
        """The removed runs that can still be brought back."""
        self.chosen: Entry | None = None
        self.last_number = 0
        self._with_snapshots: list[Entry] = []

    @property
    def dense(self) -> Entry | None:
        return self.find(None)

    def _reusable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_repeatable and not entry.is_fitted]

    def find(self, pruning: Pruning | None) -> Entry | None:
        return next((entry for entry in self._reusable() if entry.pruning == pruning), None)

    def add(self, run: Run, *, number: int | None = None, label: str | None = None, fit: Fit | None = None) -> Entry:
        """Add a run. If `number` or `label` is taken, it gets another."""
        if run.experiment.pruning is None and fit is None:
            number = 0
        elif number is None or number < 1 or number in {entry.number for entry in self.entries}:
            number = self.last_number + 1
        self.last_number = max(self.last_number, number)
        return self._insert(Entry(number, label or (f"run {number}" if number else "dense"), run, fit))

    def _insert(self, entry: Entry) -> Entry:
        entry.label = self._free_label(entry.label)
        self.entries = sorted([*self.entries, entry], key=lambda entry: entry.number)
        RUN_COLORS[entry.run] = entry.color
        return entry

    def replace_run(self, entry: Entry, run: Run) -> None:
        entry.run = run
        entry.result = None
        RUN_COLORS[run] = entry.color

    def remove(self, entry: Entry) -> None:
        self.entries = [other for other in self.entries if other is not entry]
        if entry in self._with_snapshots:
            self._with_snapshots.remove(entry)
            record_of(entry.run).snapshots = ()
        if self.chosen is entry:
            self.chosen = self.entries[-1] if self.entries else None

    def discard_outdated(self, entry: Entry) -> None:
        """Take out a run that a move of the controls has outdated. It never ended, so its number is free again."""
        if entry in self.entries and entry.number == self.last_number:
            self.last_number -= 1
        self.remove(entry)

    def undo_removal(self, entry: Entry) -> None:
        self.removed = [other for other in self.removed if other is not entry]
        self.chosen = self._insert(entry)

    def rename(self, entry: Entry, label: str) -> None:
        if label.strip() not in ("", entry.label):
            entry.label = self._free_label(label.strip())

    def droppable(self) -> list[Entry]:
        """The runs that may be dropped beyond MAX_UNPINNED, oldest first."""
        return [entry for entry in self.entries if entry.number and not entry.is_kept]

    def surplus(self) -> list[Entry]:
        """The runs to drop now. The chosen one is spared."""
        droppable = self.droppable()
        return [entry for entry in droppable if entry is not self.chosen][: max(0, len(droppable) - MAX_UNPINNED)]

    def best_source(self, pruning: Pruning | None) -> Entry | None:
        """The run that spares a new one with this pruning the most steps, if any spares some."""
        usable = [entry for entry in self._reusable() if entry.run.status != "failed"]
        usable = [entry for entry in usable if record_of(entry.run).snapshots or entry.run.status == "stopped"]
        shared = {entry: record_of(entry.run).shared_steps(pruning) for entry in usable}
        best = max(reversed(shared), key=shared.__getitem__, default=None)
        return best if best is not None and shared[best] else None

    def keep_snapshots(self, used: Iterable[Entry]) -> None:
        """Note that these runs were just used, and free the snapshots of those used longest ago."""
        for entry in used:
            if entry.is_fitted or entry not in self.entries:
                record_of(entry.run).snapshots = ()
            elif entry.number:
                self._with_snapshots = [*(other for other in self._with_snapshots if other is not entry), entry]
        while len(self._with_snapshots) > MAX_WITH_SNAPSHOTS:
            record_of(self._with_snapshots.pop(0).run).snapshots = ()
        baseline_has_snapshots = (dense := self.dense) is not None and bool(
            dense.metrics and record_of(dense.run).snapshots
        )
        for record in (record_of(entry.run) for entry in self._with_snapshots):
            # Two schedules hardly ever agree beyond their first cuts, and before those the baseline serves.
            last = record.setup.total_steps if record.setup.first_cut is None else record.setup.first_cut
            first = last if baseline_has_snapshots else 0
            record.snapshots = tuple(snapshot for snapshot in record.snapshots if first <= snapshot.log.step <= last)

    def _free_label(self, wanted: str) -> str:
        taken = {entry.label for entry in self.entries}
        label = wanted
        copy = 1
        while label in taken:
            copy += 1
            label = f"{wanted} ({copy})"
        return label
