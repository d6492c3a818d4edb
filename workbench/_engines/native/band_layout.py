"""The bands of one phase: their order, where they find their arrays, and what they prefetch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench._engines.native.stages import MOST_SHARDS, MOST_TASKS_PER_THREAD, Stage
from workbench._graph.shapes import round_up
from workbench._graph.store import Ints
from workbench._kernels.runtime.bands import BandedCall, Stream
from workbench._kernels.runtime.buffers import AddressTable, Scratch
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_BAND_BYTES = 2**15
"""The bytes in all the arrays of a band, where it can be so small. They fit the first-level cache."""
_CACHED_BYTES = 2**20
_STRETCH_WINDOWS = 2
"""A reversed phase still goes forward for the span of so many windows, since it must fetch one span to begin."""
_BURST = 1.25
"""The most that a band prefetches of an array, over the average. Just before a jump it may take twice that."""


def is_large(scratch: Scratch) -> bool:
    """Whether an array has probably left a core's own caches by the next phase."""
    return 4 * scratch.size > _CACHED_BYTES


def _spread_out(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The bytes that each band prefetches, given those that each needs. A burst is begun several bands early."""
    needed = np.cumsum(ends - starts)
    most = round_up(int(_BURST * needed[-1] / len(needed)), 64) * np.arange(len(needed))
    done = np.maximum.accumulate((needed - most)[::-1])[::-1] + most
    jumps = needed[:-1][starts[1:] != ends[:-1]]
    np.maximum.at(done, np.maximum(done.searchsorted(jumps, "right") - 1, 0), jumps)  # No band's bytes may cross one.
    band = np.minimum(needed.searchsorted(done, "right"), len(needed) - 1)
    first = ends[band] - needed[band] + done
    return first, first + np.diff(done, append=done[-1])


def _tapered_tasks(shards: int, cycles: float) -> tuple[int, Ints]:
    """The number of tasks, and the task of each shard in turn.

    Each task takes half of what is left of its thread's share. So few tasks are needed, and yet the last ones, which
    a quicker thread steals, are short.
    """
    most = task_count(cycles, shards)
    threads = min(most, thread_count())
    rounds = min(most // threads, (shards // threads).bit_length(), MOST_TASKS_PER_THREAD)
    thread = np.arange(shards) * threads // shards
    left = thread.searchsorted(thread, "right") - np.arange(shards)
    halvings = np.log2(np.bincount(thread)[thread] / left).astype(np.int64)
    return threads * rounds, thread * rounds + np.minimum(halvings, rounds - 1)


class BandLayout:
    """The local arrays lie in each task's own memory.

    In a reversed phase each thread takes its shards from the last to the first. It then begins with the sites that
    the phase before has left in the caches. The sums within a shard keep their order.
    """

    def __init__(self, stages: Sequence[Stage], local: Sequence[Scratch], *, is_reversed: bool) -> None:
        self._stages = stages
        self._sites = sites = stages[0]["sites"]
        self._arrays = {scratch: 4 * scratch.size // sites for stage in stages for _, scratch in stage.operands()}
        """The bytes of one site of each array."""
        length = max(1, _BAND_BYTES // sum(self._arrays.values()))
        length = round_up(length, int(np.lcm.reduce([stage.site_multiple for stage in stages])))
        # Sums are cut by the shapes alone. Where there are none, the threads may have a say.
        room = [stage.shards for stage in stages if stage.shards] or [max(MOST_SHARDS, 2 * thread_count())]
        shards = min(sites, *room)
        bounds = sites * np.arange(shards + 1) // shards
        shard_of = np.repeat(np.arange(shards), -(-np.diff(bounds) // length))
        firsts = bounds[shard_of] + (np.arange(len(shard_of)) - shard_of.searchsorted(shard_of)) * length
        self._order = self._reversed(shard_of) if is_reversed else np.arange(len(shard_of))
        self._shard_of = shard_of[self._order]
        self._firsts = firsts[self._order]
        self._ends = np.append(firsts[1:], sites)[self._order]
        self._begins_shard = self._firsts == bounds[self._shard_of]

        # Each task has its own memory, which should stay cached.
        private = [scratch for stage in stages for _, scratch in stage.private_arrays()]
        self._tasks, task_of = _tapered_tasks(shards, sum(stage.cycles for stage in stages))
        self._task_of = task_of[np.cumsum(self._begins_shard) - 1]
        longest = int((self._ends - self._firsts).max())
        sizes = {scratch: self._arrays[scratch] * longest for scratch in local}
        sizes |= {scratch: 4 * scratch.size for scratch in private}
        ends = np.cumsum([0, *sizes.values()])
        task_bytes = 1 << int(ends[-1]).bit_length()  # A round size lets the next phase take the same memory.
        self._memory = Scratch(self._tasks * task_bytes // 4)
        self._shifts = {
            scratch: self._task_of * task_bytes + start - self._firsts * self._arrays.get(scratch, 0)
            for scratch, start in zip(sizes, ends, strict=False)
        }
        """For each band, where a local array would begin if it were whole."""

    def _reversed(self, shard_of: Ints) -> Ints:
        shards = shard_of[-1] + 1
        spans = [stage.window.span / (4 * stage.window.scratch.size) for stage in self._stages if stage.window]
        stretch = max(1, round(_STRETCH_WINDOWS * max(spans, default=0) * shards))
        return np.lexsort((-(shard_of // stretch), shard_of * thread_count() // shards))

    def _new_under(self, window: AddressTable) -> tuple[Ints, Ints]:
        """For each band, the bytes under its windows that the bands just before it have not read."""
        in_order = np.sort(self._firsts)
        nearest = np.minimum.reduceat(window.nearest, in_order)[self._order]
        farthest = np.maximum.reduceat(window.farthest, in_order)[self._order]
        is_jump = self._firsts != np.append(-1, self._ends[:-1])
        apart = np.cumsum(is_jump) * (4 * window.scratch.size + 1)  # It makes the maximum begin anew at each jump.
        ends = np.maximum.accumulate(farthest + apart) - apart
        return np.minimum(np.maximum(nearest, np.roll(ends, 1) * ~is_jump), ends), ends

    def _streams(self) -> Iterator[Stream]:
        calls = sum(stage.prefetches for stage in self._stages) * (self._ends - self._firsts)
        if not calls.any():
            return
        by_span = sorted(filter(None, (stage.window for stage in self._stages)), key=lambda window: window.span)
        windows = {window.scratch: window for window in by_span}
        for scratch in self._arrays | windows:
            if is_large(scratch) and scratch not in self._shifts:
                if size := self._arrays.get(scratch):
                    starts, ends = _spread_out(self._firsts * size, self._ends * size)
                else:
                    starts, ends = _spread_out(*self._new_under(windows[scratch]))
                yield Stream(scratch, starts, ends, 64 * np.ceil((ends - starts) / 64 / calls).astype(np.int64).clip(1))

    def _placed(self, stage: Stage) -> tuple[KernelCall, dict[str, Ints]]:
        """A stage's call, and what each band adds to its arguments."""
        call = stage.copy()
        lengths = self._ends - self._firsts
        added = {"first_site": self._firsts, "sites": lengths - self._sites}
        if stage.shards:
            added |= {"shard": self._shard_of, "continues": 1 - self._begins_shard}
        if "ends_shard" in stage.fields:
            added["ends_shard"] = np.roll(self._begins_shard, -1).astype(np.int64)
        for name, scratch in (*stage.operands(), *stage.private_arrays()):
            if scratch not in self._shifts:
                continue
            if isinstance(table := stage[name], AddressTable):
                in_order = np.argsort(self._order)
                offsets = table.offsets + np.repeat(self._shifts[scratch][in_order], lengths[in_order])[:, None]
                call.set(**{name: replace(table, scratch=self._memory, offsets=offsets)})
            else:
                call.set(**{name: self._memory})
                added[name] = self._shifts[scratch]
        return call, added

    def call(self) -> BandedCall:
        starts = self._task_of.searchsorted(np.arange(self._tasks + 1))
        call = BandedCall([self._placed(stage) for stage in self._stages], [*self._streams()], starts)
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
