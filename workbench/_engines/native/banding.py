"""Fuses neighbouring stages: each band goes through all of them while it is in the cache.

An array that no other phase needs never exists as a whole. Each task keeps only its current band of it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from workbench._engines.native.stages import MOST_SHARDS, Cut, Stage
from workbench._graph.shapes import round_up
from workbench._graph.store import Ints
from workbench._kernels.runtime.bands import BandedCall
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.lookahead import CURSOR_FIELDS
from workbench._kernels.runtime.processor import ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_BAND_FLOATS = 2**13
"""The floats in all the arrays of a band, where it can be so small. They fit the first-level cache."""


@dataclass(eq=False)
class _Group:
    """Stages that share a phase."""

    stages: list[Stage] = field(default_factory=list)
    stored: set[Scratch] = field(default_factory=set)
    """The outputs of lazy stages that a later phase reads."""

    def scratches(self) -> set[Scratch]:
        return {scratch for stage in self.stages for scratch in stage.scratches()}


def _can_share_phase(stages: Sequence[Stage]) -> bool:
    """Whether stages can be cut alike, and each finds all that it reads when its band's turn comes."""
    written = {stage.output for stage in stages}
    is_ready = not any(written.intersection(stage.whole_inputs()) for stage in stages)
    return is_ready and bool(set.intersection(*(stage.cuts for stage in stages)))


class _Schedule:
    """Puts the calls into phases, in order. A lazy stage waits for its readers."""

    def __init__(self, phases: Sequence[Sequence[KernelCall]]) -> None:
        self.phases: list[Sequence[KernelCall] | _Group] = []
        self._open = _Group()
        self._lazy: dict[Scratch, Stage] = {}
        self._stored: set[Scratch] = set()
        for calls in phases:
            others = [call for call in calls if not isinstance(call, Stage)]
            for stage in (call for call in calls if isinstance(call, Stage)):
                if stage.lazy and stage.output is not None and stage.output.memory is None:
                    self._lazy[stage.output] = stage
                else:
                    self._add(stage)
            if others:
                self._store([scratch for call in others for scratch in call.scratches()])
                self._close()
                self.phases.append(others)
        self._close()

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

    def _with_lazy_inputs(self, stage: Stage, cuts: set[Cut]) -> list[Stage]:
        """The lazy stages that can run in a stage's bands, and then that stage. The other inputs are stored."""
        self._store(stage.whole_inputs())
        stages = []
        for _, scratch in stage.operands():
            if scratch in self._lazy and scratch is not stage.output:
                if cuts & self._lazy[scratch].cuts:
                    stages += self._with_lazy_inputs(self._lazy[scratch], cuts)
                else:
                    self._store([scratch])
        return [*stages, stage]

    def _add(self, stage: Stage) -> None:
        stages = self._with_lazy_inputs(stage, stage.cuts)
        if not _can_share_phase(self._open.stages + stages):
            self._close()
        self._open.stages = list(dict.fromkeys(self._open.stages + stages))


class _Grid(NamedTuple):
    """The bands of a phase. A *part* is a range of the sites or the tiles, and a band has one part and some channels."""

    parts: int
    """The number of sites, or of tiles."""
    first_parts: Ints
    part_counts: Ints
    first_channels: Ints | None
    channel_counts: Ints | None
    shards: Ints
    continues: Ints
    """Whether a band adds to the sums of the one before, so that one task must have both."""


def _shard_count(stages: Sequence[Stage], parts: int) -> int:
    """Sums are cut by the shapes alone. Where there are none, the threads may have a say."""
    room = [stage.shards for stage in stages if stage.shards]
    return min(parts, *(room or [max(MOST_SHARDS, 2 * thread_count())]))


def _site_grid(stages: Sequence[Stage], sites: int, floats: int) -> _Grid:
    length = round_up(max(1, _BAND_FLOATS * sites // floats), max(stage.site_multiple for stage in stages))
    count = _shard_count(stages, sites)
    bounds = sites * np.arange(count + 1) // count
    shards = np.repeat(np.arange(count), -(-np.diff(bounds) // length))
    ranks = np.arange(len(shards)) - shards.searchsorted(shards)
    firsts = bounds[shards] + ranks * length
    return _Grid(sites, firsts, np.diff(firsts, append=sites), None, None, shards, ranks > 0)


def _channel_grid(stages: Sequence[Stage], tiles: int, channels: int, floats: int) -> _Grid:
    width = max(1, _BAND_FLOATS * tiles * channels // floats)
    first_channels, parts = np.indices((-(-channels // width), tiles)).reshape(2, -1) * [[width], [1]]
    shards = parts * _shard_count(stages, tiles) // tiles
    order = np.argsort(shards, kind="stable")
    first_channels, parts, shards = first_channels[order], parts[order], shards[order]
    continues = (np.diff(shards, prepend=-1) == 0) & (np.diff(first_channels, prepend=-1) == 0)
    widths = np.minimum(width, channels - first_channels)
    return _Grid(tiles, parts, np.ones_like(parts), first_channels, widths, shards, continues)


def _grid_of(stages: Sequence[Stage], tiles: int) -> _Grid:
    floats = sum({scratch: scratch.size for stage in stages for _, scratch in stage.operands()}.values())
    cuts = dict(set.intersection(*(stage.cuts for stage in stages)))
    if True in cuts and (cuts[True] >= MOST_SHARDS or False not in cuts):
        return _site_grid(stages, cuts[True], floats)
    return _channel_grid(stages, tiles, cuts[False], floats)


class _Layout:
    """Where the bands of a phase find their arrays. The local ones lie side by side in each task's own memory."""

    def __init__(self, grid: _Grid, task_of: Ints, local: Sequence[Scratch]) -> None:
        self._grid = grid
        self._task_of = task_of
        self._channels = 1 if grid.channel_counts is None else int((grid.first_channels + grid.channel_counts).max())
        self._width = 1 if grid.channel_counts is None else int(grid.channel_counts.max())
        sizes = [self._part_bytes(scratch) * int(grid.part_counts.max()) for scratch in local]
        self._offsets = dict(zip(local, np.cumsum([0, *sizes]), strict=False))
        # A round size lets the next phase take the same memory, which is still in the cache.
        self._task_bytes = 1 << sum(sizes).bit_length()
        self._memory = Scratch((int(task_of[-1]) + 1) * self._task_bytes // 4)

    def _part_bytes(self, scratch: Scratch) -> int:
        return 4 * scratch.size // self._grid.parts // self._channels * self._width

    def _pitch(self, scratch: Scratch) -> int:
        if self._grid.first_channels is None:
            return self._part_bytes(scratch)
        return ROW_BYTES * (self._width if scratch in self._offsets else self._channels)

    def _shifts(self, scratch: Scratch) -> Ints:
        """For each band, where a local array would begin if it were whole."""
        grid = self._grid
        start = grid.first_parts * self._part_bytes(scratch)
        if grid.first_channels is not None:
            start = start + grid.first_channels * ROW_BYTES
        return self._task_of * self._task_bytes + self._offsets[scratch] - start

    def next_runs(self, scratch: Scratch) -> Ints:
        """For each band, the next band's part of a whole array, as a run of rows."""
        grid = self._grid
        part_bytes = 4 * scratch.size // grid.parts
        if grid.first_channels is None:
            runs = grid.first_parts * part_bytes, ROW_BYTES, grid.part_counts * part_bytes // ROW_BYTES
        else:
            pitch = self._channels * ROW_BYTES
            runs = grid.first_parts * part_bytes + grid.first_channels * ROW_BYTES, pitch, part_bytes // pitch
        return np.roll(np.column_stack(np.broadcast_arrays(*runs)), -1, axis=0)

    def placed(self, stage: Stage) -> tuple[KernelCall, dict[str, Ints]]:
        """A stage's call, and what each band adds to its arguments."""
        grid = self._grid
        call = stage.copy()
        sites = stage["sites"] // grid.parts
        added = {"first_site": grid.first_parts * sites, "sites": grid.part_counts * sites}
        if grid.first_channels is not None and grid.channel_counts is not None:
            added |= {"first_channel": grid.first_channels, "channels": grid.channel_counts}
        if stage.shards:
            added |= {"shard": grid.shards, "continues": grid.continues}
        call.set(**dict.fromkeys(added, 0))
        for name, scratch in stage.operands():
            if f"{name}_pitch" in stage.fields:
                call.set(**{f"{name}_pitch": self._pitch(scratch)})
            if scratch not in self._offsets:
                continue
            if isinstance(table := stage[name], AddressTable):
                offsets = table.offsets + np.repeat(self._shifts(scratch), grid.part_counts)[:, None]
                call.set(**{name: replace(table, scratch=self._memory, offsets=offsets)})
            else:
                call.set(**{name: self._memory})
                added[name] = self._shifts(scratch)
        return call, added


def _banded_call(stages: Sequence[Stage], local: Sequence[Scratch], tiles: int) -> BandedCall:
    grid = _grid_of(stages, tiles)
    beginnings = np.flatnonzero(~grid.continues)
    # Each task has its own memory, which should stay cached.
    most = min(len(beginnings), 2 * thread_count()) if local else len(beginnings)
    tasks = task_count(sum(stage.cycles for stage in stages), most)
    starts = np.append(beginnings[len(beginnings) * np.arange(tasks) // tasks], len(grid.shards))
    task_of = np.repeat(np.arange(tasks), np.diff(starts))
    layout = _Layout(grid, task_of, local)
    placed = [layout.placed(stage) for stage in stages]
    cursors = zeros(tasks, CURSOR_FIELDS, dtype=np.int64)
    busiest = max(stage.cycles for stage in stages)
    for call, added in placed:
        if 2 * call.cycles > busiest:
            call.set(ahead=cursors)
            added["ahead"] = task_of * cursors[0].nbytes
    whole = [scratch for stage in stages for _, scratch in stage.operands() if scratch not in local]
    return BandedCall(placed, starts, {scratch: layout.next_runs(scratch) for scratch in whole}, cursors)


def in_bands(phases: Sequence[Sequence[KernelCall]], tiles: int) -> list[Sequence[KernelCall]]:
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
        return _banded_call(group.stages, local, tiles)

    return [[fused(phase)] if isinstance(phase, _Group) else phase for phase in scheduled]
