"""The points from which a run can go on or branch, kept within a memory cap."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench._engines.protocol import State
from workbench._forking import cached_property
from workbench._training.log import Log

MAX_BYTES = 128 * 2**20
MAX_COUNT = 32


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
