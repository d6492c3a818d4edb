"""Fuses neighbouring stages: each band goes through all of them while it is in the cache.

An array that no other phase needs never exists as a whole. Each task keeps only its current band of it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from workbench._engines.native.stages import MOST_SHARDS, Stage
from workbench._graph.shapes import round_up
from workbench._graph.store import Ints
from workbench._kernels.layers.rows import AHEAD
from workbench._kernels.runtime.bands import BandedCall
from workbench._kernels.runtime.buffers import AddressTable, Scratch
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_BAND_BYTES = 2**15
"""The bytes in all the arrays of a band, where it can be so small. They fit the first-level cache."""
_CACHED_BYTES = 3 * 2**20
"""An array up to this size is probably still cached, and prefetching it costs more than it saves."""
_MOST_STAGES = 32
"""The most stages that are gathered into a phase, or that wait in one chain. It keeps planning linear in the depth."""


@dataclass(eq=False)
class _Group:
    """Stages that share a phase."""

    stages: list[Stage] = field(default_factory=list)
    stored: set[Scratch] = field(default_factory=set)
    """The outputs of lazy stages that a later phase reads."""

    def scratches(self) -> set[Scratch]:
        return {scratch for stage in self.stages for scratch in stage.scratches()}


def _can_share_phase(stages: Sequence[Stage]) -> bool:
    """Whether stages have the same sites, and each finds all that it reads when its band's turn comes."""
    written = {stage.output for stage in stages}
    is_ready = not any(written.intersection(stage.whole_inputs()) for stage in stages)
    return is_ready and len({stage["sites"] for stage in stages}) == 1


class _Schedule:
    """Puts the calls into phases, in order. A lazy stage waits for its readers."""

    def __init__(self, phases: Sequence[Sequence[KernelCall]]) -> None:
        self.phases: list[Sequence[KernelCall] | _Group] = []
        self._open = _Group()
        self._lazy: dict[Scratch, Stage] = {}
        self._stored: set[Scratch] = set()
        self._chain_lengths: Counter[Scratch] = Counter()
        every_call = [call for calls in phases for call in calls]
        mentions = Counter(scratch for call in every_call for scratch in set(call.scratches()))
        awaited = {scratch for call in every_call if isinstance(call, Stage) for scratch in call.waits_for}
        for calls in phases:
            others = [call for call in calls if not isinstance(call, Stage)]
            for stage in (call for call in calls if isinstance(call, Stage)):
                output = stage.output
                if output and output.memory is None and (stage.lazy or (output in awaited and mentions[output] == 2)):
                    self._put_off(stage, output)
                else:
                    self._add(stage)
            if others:
                self._store([scratch for call in others for scratch in call.scratches()])
                self._close()
                self.phases.append(others)
        self._close()

    def _put_off(self, stage: Stage, output: Scratch) -> None:
        self._lazy[output] = stage
        self._chain_lengths[output] = 1 + sum(self._chain_lengths[scratch] for _, scratch in stage.operands())
        if self._chain_lengths[output] > _MOST_STAGES:
            self._store([output])
            del self._lazy[output], self._chain_lengths[output]

    def _close(self) -> None:
        if self._open.stages:
            self.phases.append(self._open)
            self._open = _Group()

    def _store(self, scratches: Collection[Scratch]) -> None:
        """See that those arrays exist as a whole."""
        for scratch in scratches:
            if scratch in self._lazy and scratch not in self._stored:
                self._add(self._lazy[scratch])
                self._open.stored.add(scratch)
                self._stored.add(scratch)

    def _with_lazy_inputs(self, stage: Stage) -> list[Stage]:
        """The lazy stages that can run in a stage's bands, and then that stage. The other inputs are stored."""
        self._store(stage.whole_inputs())
        stages = []
        for _, scratch in stage.operands():
            if scratch in self._lazy and scratch is not stage.output:
                if self._lazy[scratch]["sites"] == stage["sites"]:
                    stages += self._with_lazy_inputs(self._lazy[scratch])
                else:
                    self._store([scratch])
        return [*stages, stage]

    def _add(self, stage: Stage) -> None:
        stages = self._with_lazy_inputs(stage)
        if len(self._open.stages) >= _MOST_STAGES or not _can_share_phase(self._open.stages + stages):
            self._close()
        self._open.stages = list(dict.fromkeys(self._open.stages + stages))


class _Bands:
    """The bands of one phase, and where they find their arrays. The local ones lie in each task's own memory."""

    def __init__(self, stages: Sequence[Stage], local: Sequence[Scratch]) -> None:
        self._stages = stages
        self._sites = sites = stages[0]["sites"]
        self._arrays = {scratch: 4 * scratch.size // sites for stage in stages for _, scratch in stage.operands()}
        """The bytes of one site of each array."""
        length = max(1, _BAND_BYTES // sum(self._arrays.values()))
        length = round_up(length, max(stage.site_multiple for stage in stages))
        # Sums are cut by the shapes alone. Where there are none, the threads may have a say.
        room = [stage.shards for stage in stages if stage.shards] or [max(MOST_SHARDS, 2 * thread_count())]
        shards = min(sites, *room)
        bounds = sites * np.arange(shards + 1) // shards
        self._shard_of = np.repeat(np.arange(shards), -(-np.diff(bounds) // length))
        self._ranks = np.arange(len(self._shard_of)) - self._shard_of.searchsorted(self._shard_of)
        self._firsts = bounds[self._shard_of] + self._ranks * length
        self._lengths = np.diff(self._firsts, append=sites)

        # Each task has its own memory, which should stay cached.
        most = min(shards, 2 * thread_count()) if local else shards
        self._tasks = task_count(sum(stage.cycles for stage in stages), most)
        self._task_of = self._shard_of * self._tasks // shards
        ends = np.cumsum([0, *(self._arrays[scratch] * int(self._lengths.max()) for scratch in local)])
        task_bytes = 1 << int(ends[-1]).bit_length()  # A round size lets the next phase take the same memory.
        self._memory = Scratch(self._tasks * task_bytes // 4)
        self._shifts = {
            scratch: self._task_of * task_bytes + start - self._firsts * self._arrays[scratch]
            for scratch, start in zip(local, ends, strict=False)
        }
        """For each band, where a local array would begin if it were whole."""

    def _ahead(self, stage: Stage) -> Iterator[tuple[Scratch, Ints]]:
        """The large arrays that a stage prefetches, and for each band where the next one begins in them.

        Each stage that can does so for its own windows, and the slowest of them also for the arrays of all stages.
        """
        if not stage.prefetches:
            return
        following = np.minimum(self._firsts + self._lengths, self._sites - 1)
        table = stage["indirection"]
        starts = {table.scratch: table.farthest[following]}
        if stage is max((each for each in self._stages if each.prefetches), key=lambda each: each.cycles):
            starts |= {scratch: following * size for scratch, size in self._arrays.items()}
        for scratch, offsets in starts.items():
            if scratch not in self._shifts and 4 * scratch.size > _CACHED_BYTES:
                yield scratch, offsets

    def _placed(self, stage: Stage) -> tuple[KernelCall, dict[str, Ints]]:
        """A stage's call, and what each band adds to its arguments."""
        call = stage.copy()
        added = {"first_site": self._firsts, "sites": self._lengths - self._sites}
        if stage.shards:
            added |= {"shard": self._shard_of, "continues": np.sign(self._ranks)}
        for name, scratch in stage.operands():
            if scratch not in self._shifts:
                continue
            if isinstance(table := stage[name], AddressTable):
                offsets = table.offsets + np.repeat(self._shifts[scratch], self._lengths)[:, None]
                call.set(**{name: replace(table, scratch=self._memory, offsets=offsets)})
            else:
                call.set(**{name: self._memory})
                added[name] = self._shifts[scratch]
        for name, (scratch, starts) in zip(AHEAD, self._ahead(stage), strict=False):
            call.set(**{name: scratch})
            added[name] = starts
        return call, added

    def call(self) -> BandedCall:
        starts = self._task_of.searchsorted(np.arange(self._tasks + 1))
        call = BandedCall([self._placed(stage) for stage in self._stages], starts)
        call.overwrites = [*self._overwrites()]
        return call

    def _overwrites(self) -> Iterator[tuple[Scratch, Scratch]]:
        """An output does best to replace an input that its band has just read, and is done with."""
        whole = {scratch for stage in self._stages for scratch in stage.whole_inputs()}
        for index, stage in enumerate(self._stages):
            unread = {scratch for later in self._stages[index + stage.in_place :] for _, scratch in later.operands()}
            for scratch in reversed(self._arrays):
                if stage.output and scratch.size == stage.output.size and scratch not in whole | unread:
                    yield stage.output, scratch


def in_bands(phases: Sequence[Sequence[KernelCall]]) -> list[Sequence[KernelCall]]:
    """The same work, with the stages fused."""
    scheduled = _Schedule(phases).phases
    uses: Counter[Scratch] = Counter()
    for phase in scheduled:
        uses.update(phase.scratches() if isinstance(phase, _Group) else {s for call in phase for s in call.scratches()})

    def is_local(stage: Stage, group: _Group) -> bool:
        if stage.output is None or stage.output.memory is not None:
            return False
        return stage.output not in group.stored if stage.lazy else uses[stage.output] == 1

    def fused(group: _Group) -> BandedCall:
        local = [stage.output for stage in group.stages if stage.output is not None and is_local(stage, group)]
        return _Bands(group.stages, local).call()

    return [[fused(phase)] if isinstance(phase, _Group) else phase for phase in scheduled]
