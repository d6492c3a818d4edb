"""A run as the rest of the package sees it: how far it has come, and the points from which it can go on."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from workbench._engines.protocol import State
from workbench._files.migrations import Provenance
from workbench._forking import Lock, cached_property
from workbench._pruning.policy import first_difference
from workbench._pruning.pruning import Pruning
from workbench._training.backends.base import Costs
from workbench._training.log import Log
from workbench._training.setup import Setup
from workbench._training.task import Task

MAX_BYTES = 128 * 2**20
MAX_COUNT = 32
Status = Literal["running", "finished", "stopped", "failed"]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run between two steps, before any cut that is due there. Runs share snapshots, so nobody may edit one.

    Only the snapshot of a finished run comes after the cut of its step.
    """

    state: State
    log: Log

    @cached_property
    def nbytes(self) -> int:
        return self.state.nbytes + self.log.nbytes


def thinned(snapshots: Iterable[Snapshot], *, first_cut: int | None) -> tuple[Snapshot, ...]:
    """Drop snapshots until they fit, leaving the smallest gaps. The one before the first cut goes last."""
    kept = list(snapshots)
    while len(kept) > MAX_COUNT or sum(snapshot.nbytes for snapshot in kept) > MAX_BYTES:
        steps = [0, *(snapshot.log.step for snapshot in kept)]
        # The newest has no gap after it yet. Dropping it would keep the rest forever at the start of the run.
        costs = [(steps[i] == first_cut, steps[i + 1] - steps[i - 1]) for i in range(1, len(kept))]
        costs.append((steps[-1] == first_cut, steps[-1] + 1))
        del kept[costs.index(min(costs))]
    return tuple(kept)


class DivergedError(FloatingPointError):
    """The error that a run raises when its loss becomes NaN or infinite.

    The usual cause is a learning rate that is too high.

    Attributes:
        run: The failed `Run`. Its network and its tables are rolled back to the last good snapshot.
    """

    run: Any


@dataclass(eq=False, repr=False)
class RunRecord:
    """The state of one run, behind the public `Run`."""

    setup: Setup
    latest: Snapshot
    """The last point from which it can go on."""
    reused_steps: int = 0
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    """What a folder of runs saves with the run."""
    provenance: Provenance = field(default_factory=Provenance)
    task: Task = field(default_factory=Task)
    """The last call to train."""

    def __post_init__(self) -> None:
        self.snapshots: tuple[Snapshot, ...] = ()
        self.live_log: Log | None = None
        """The log while the run trains, which is ahead of the latest snapshot."""
        self.pending_warnings: list[str] = []
        """The warnings that no view has shown, to be given in the user's thread."""
        self.start_lock = Lock()

    @classmethod
    def new(cls, setup: Setup) -> Self:
        log = Log.empty(setup.total_steps, len(setup.layer_sizes), len(setup.metrics))
        return cls(setup, Snapshot(setup.backend.initial_state(), log))

    def copy_arguments(self) -> dict[str, Any]:
        """The arguments, after `setup`, for a copy that stands at the latest snapshot and has no earlier ones."""
        arguments = {argument.name: getattr(self, argument.name) for argument in dataclasses.fields(self)[1:]}
        return arguments | {"warnings": list(self.warnings), "task": copy.copy(self.task)}

    @property
    def log(self) -> Log:
        return (self.task.running and self.live_log) or self.latest.log

    @property
    def complete(self) -> bool:
        return self.latest.log.superbatches == self.setup.steps.superbatches

    @property
    def outcome(self) -> Status:
        return "failed" if self.task.error is not None else "finished" if self.complete else "stopped"

    @property
    def alive(self) -> dict[str, int]:
        """The live weights of each layer, now."""
        log = self.log
        if log.step == 0:
            return self.setup.alive(self.latest.state.params)
        counts = log.alive if log.step == log.superbatches * self.setup.batches else log.trace_alive
        return dict(zip(self.setup.layer_sizes, counts[-1].tolist(), strict=True))

    @property
    def costs(self) -> Costs | None:
        return self.setup.backend.costs(self.latest.state.params)

    def keep(self, snapshot: Snapshot) -> None:
        """Make it the latest snapshot, and remember it for branches."""
        self.latest = snapshot
        self.live_log = None
        if not self.complete:
            self.snapshots = thinned((*self.snapshots, snapshot), first_cut=self.setup.first_cut)

    def _shared_snapshots(self, other: Setup, until_step: int | None = None) -> list[Snapshot]:
        """The snapshots that a run of `other`, which differs only in its pruning, would reach too; oldest first."""
        if not self.provenance.is_current:
            return []
        snapshots = self.snapshots
        latest = self.latest
        differing_step = first_difference(self.setup.pruner, other.pruner)
        limit = min(step for step in (differing_step, until_step, other.total_steps) if step is not None)
        shared = [snapshot for snapshot in snapshots if snapshot is not latest and snapshot.log.step <= limit]
        has_last_cut = latest.log.superbatches == other.steps.superbatches
        if latest.log.step <= limit and not (
            has_last_cut and differing_step is not None and differing_step <= other.total_steps
        ):
            shared.append(latest)
        return shared

    def shared_steps(self, pruning: Pruning | None) -> int:
        """How many steps a branch with that pruning would reuse."""
        shared = self._shared_snapshots(replace(self.setup, pruning=pruning))
        return shared[-1].log.step if shared else 0

    def branched(self, other: Setup, until_step: object = None) -> "RunRecord":
        """A branch that has not started. A bad `until_step` is refused when it does."""
        shared = self._shared_snapshots(other, int(until_step) if isinstance(until_step, int | np.integer) else None)
        record = RunRecord(other, shared[-1], shared[-1].log.step) if shared else RunRecord.new(other)
        if record.complete:  # It will train no step, and so come upon none of these itself.
            record.warnings = [text for text in self.warnings if text not in self.setup.start_warnings()]
        record.snapshots = thinned(shared[:-1] if record.complete else shared, first_cut=other.first_cut)
        return record
