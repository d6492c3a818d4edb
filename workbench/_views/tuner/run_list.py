"""The runs that a Tuner holds, with their labels, colours, pins and figures: in memory, and in their files' notes."""

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from workbench._pruning.criteria import MissingCriterion
from workbench._pruning.pruning import Pruning
from workbench._training.experiment import Experiment, Run, record_of
from workbench._training.folder import RunFolder, family_key
from workbench._views.palette import NEUTRAL_COLOR, SERIES_COLORS
from workbench._views.tuner.curves import Curves, Repeats

MAX_UNPINNED = 30
# Snapshots outweigh the rest of a run several times, and the runs used last are the ones that get branched.
MAX_WITH_SNAPSHOTS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """What a run came to, worked out once when it ends."""

    curves: Curves
    val_loss: float
    val_accuracy: float
    sparsity: float
    multiplies: int | None
    file_bytes: int | None
    metrics: dict[str, float]

    @classmethod
    def of(cls, run: Run) -> "Result":
        costs, history, curves = record_of(run).costs, run.history, Curves.of(run)
        loss, accuracy = history[["val_loss", "val_accuracy"]].iloc[-1] if len(history) else [float("nan")] * 2
        figures = (sum(costs.multiplies.values()), costs.file_bytes) if costs else (None, None)
        names = record_of(run).setup.metrics if len(history) else ()
        metrics = {name: float(history[f"val_{name}"].iloc[-1]) for name in names}
        return cls(curves, loss, accuracy, curves.final_sparsity, figures[0], figures[1], metrics)


@dataclasses.dataclass(eq=False)
class Entry:
    """A run and what the Tuner knows of it. Number 0 is the dense baseline."""

    number: int
    label: str
    run: Run
    pinned: bool = False
    result: Result | None = None  # None while it trains.
    repeats: Repeats | None = None
    file_name: str | None = None

    @property
    def pruning(self) -> Pruning | None:
        return self.run.experiment.pruning

    @property
    def lacks_criterion(self) -> bool:
        """Whether it was pruned with a user's function, and then read from a file, which cannot hold one."""
        return self.pruning is not None and isinstance(self.pruning.criterion, MissingCriterion)

    @property
    def is_repeatable(self) -> bool:
        """Whether training its settings now is known to give this very run, so that it can stand in for that."""
        return not self.lacks_criterion and record_of(self.run).other_rule is None

    @property
    def color(self) -> str:
        return SERIES_COLORS[(self.number - 1) % len(SERIES_COLORS)] if self.number else NEUTRAL_COLOR


class RunList:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.chosen: Entry | None = None
        self._with_snapshots: list[Entry] = []

    def find(self, pruning: Pruning | None) -> Entry | None:
        return next((entry for entry in self.entries if entry.pruning == pruning and entry.is_repeatable), None)

    def add(self, run: Run, *, number: int | None = None, label: str | None = None) -> Entry:
        """`number` and `label` are wishes: where one is taken, another is given."""
        taken = {entry.number for entry in self.entries}
        if run.experiment.pruning is None:
            number = 0
        elif number is None or number < 1 or number in taken:
            number = max(taken, default=0) + 1
        entry = Entry(number, self._free_label(label or (f"run {number}" if number else "dense")), run)
        self.entries = sorted([*self.entries, entry], key=lambda entry: entry.number)
        return entry

    def remove(self, entry: Entry) -> None:
        self.entries = [other for other in self.entries if other is not entry]
        self._with_snapshots = [other for other in self._with_snapshots if other is not entry]
        if self.chosen is entry:
            self.chosen = self.entries[-1] if self.entries else None

    def rename(self, entry: Entry, label: str) -> None:
        if label.strip() not in ("", entry.label):
            entry.label = self._free_label(label.strip())

    def surplus(self) -> list[Entry]:
        """The oldest unpinned runs beyond the cap. The chosen run is never among them."""
        unpinned = [entry for entry in self.entries if entry.number and not entry.pinned]
        spare = [entry for entry in unpinned if entry is not self.chosen]
        return spare[: max(0, len(unpinned) - MAX_UNPINNED)]

    def best_source(self, pruning: Pruning | None) -> Entry | None:
        """The run that spares a new one with this pruning the most steps, if any spares some."""
        usable = [entry for entry in self.entries if entry.run.status != "failed" and entry.is_repeatable]
        usable = [entry for entry in usable if record_of(entry.run).snapshots or entry.run.status == "stopped"]
        shared = {entry: record_of(entry.run).shared_steps(pruning) for entry in usable}
        best = max(reversed(shared), key=shared.__getitem__, default=None)
        return best if best is not None and shared[best] else None

    def keep_snapshots(self, used: Iterable[Entry]) -> None:
        """Note that these runs were just used, and free the snapshots of those used longest ago."""
        for entry in used:
            if entry.number and entry in self.entries:
                self._with_snapshots = [*(other for other in self._with_snapshots if other is not entry), entry]
        while len(self._with_snapshots) > MAX_WITH_SNAPSHOTS:
            record_of(self._with_snapshots.pop(0).run).snapshots = ()

    def _free_label(self, wish: str) -> str:
        taken = {entry.label for entry in self.entries}
        label, copy = wish, 1
        while label in taken:
            copy += 1
            label = f"{wish} ({copy})"
        return label


def save_entry(folder: RunFolder, entry: Entry) -> None:
    repeats = entry.repeats and dataclasses.asdict(entry.repeats)
    notes = {"number": entry.number, "label": entry.label, "pinned": entry.pinned, "repeats": repeats}
    entry.file_name = entry.file_name or folder.new_family_name(family_key(entry.run.experiment))
    folder.save(entry.run, entry.file_name, {"tuner": notes})


def load_entries(folder: RunFolder, experiment: Experiment, runs: RunList) -> list[str]:
    """Fill the list. A file that cannot be used is left where it is, and gets one of the warnings returned."""
    family, skipped = family_key(experiment), []
    for name in folder.family_names(family):
        try:
            _add(folder.load_of_family(name, family, experiment), name, runs)
        except (OSError, ValueError) as error:
            skipped.append(f"{name} was skipped: {error}")
    runs.chosen = runs.entries[-1] if runs.entries else None
    return skipped


def _add(run: Run, file_name: str, runs: RunList) -> None:
    result, saved = Result.of(run), record_of(run).notes.get("tuner")
    twin = runs.find(run.experiment.pruning) if record_of(run).other_rule is None else None
    if twin:  # Two Tuners each trained it.
        if twin.run.step >= run.step:
            return
        runs.remove(twin)

    def remembered(name: str, kind: type) -> Any:
        value = saved.get(name) if isinstance(saved, dict) else None
        return value if type(value) is kind else None

    entry = runs.add(run, number=remembered("number", int), label=remembered("label", str))
    entry.result, entry.file_name, entry.pinned = result, file_name, bool(remembered("pinned", bool))
    with suppress(KeyError, TypeError, ValueError):
        entry.repeats = Repeats.from_json(remembered("repeats", dict))
