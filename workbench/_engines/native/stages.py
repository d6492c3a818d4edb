"""Stages: kernel calls that can work on one band of a batch at a time."""

from collections.abc import Iterator
from typing import Any

from workbench._graph.store import Floats
from workbench._kernels.layers.rows import PAIR_FLOATS
from workbench._kernels.runtime.buffers import AddressTable, Scratch
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import KernelCall

MOST_SHARDS = 16
"""The most shards into which a sum over a batch is split."""
MOST_TASKS_PER_THREAD = 4
"""Where each task has its own memory. More would balance the threads better, but crowd the caches."""
MOST_SITES_PER_SHARD = 1024
"""A float32 sum over more would drift, so a very large batch gets further shards."""


def fewest_shards(sites: int) -> int:
    """The shards for which a stage must have room, so as not to limit those of the stages beside it."""
    return max(min(sites, MOST_SHARDS), sites // MOST_SITES_PER_SHARD)


class Stage(KernelCall):
    """A call whose arguments `first_site` and `sites` give its band. As it is made, they cover the whole batch.

    `reads` and `writes` name the arrays of which a band touches only its own sites. A stage that sums over the batch
    has room for `shards`, and takes `shard` and `continues`. A `lazy` stage is so cheap that it is run again for each
    reader, instead of keeping its output. One that is `in_place` may overwrite what it reads. The stages that write
    the arrays named in `waits_for` are put off until this one, if it alone reads them. Each task has its own copy of
    the arrays named in `private`. `prefetches` is about how often a stage calls `prefetch_ahead` for each site.
    """

    def __init__(
        self,
        kernel: Kernel[Any],
        arguments: Any,
        cycles: float,
        *,
        reads: tuple[str, ...],
        writes: str | None = None,
        shards: int | None = None,
        site_multiple: int = 1,
        lazy: bool = False,
        in_place: bool = False,
        waits_for: tuple[str, ...] = (),
        private: tuple[str, ...] = (),
        prefetches: float = 0,
    ) -> None:
        super().__init__(kernel, arguments, 1, cycles)
        self._reads = reads
        self._writes = writes
        self._private = private
        self.shards = shards
        self.site_multiple = site_multiple
        self.lazy = lazy
        self.in_place = in_place
        self.prefetches = prefetches
        self.waits_for = [self[name] for name in waits_for]

    def sum_into(self, sums: Floats) -> None:
        """Let the stage fill a batch norm's sums. It then takes no more shards than those have room for."""
        room, channels, _ = sums.shape
        self.set(sums=sums, pairs=Scratch(channels * PAIR_FLOATS))
        self._private += ("pairs",)
        self.shards = min(self.shards or room, room)

    @property
    def window(self) -> AddressTable | None:
        """The table through which a site reads the pixels of other sites, if it does."""
        return self["indirection"] if "indirection" in self.fields and "indirection" not in self._reads else None

    @property
    def output(self) -> Scratch | None:
        return self[self._writes] if self._writes else None

    def operands(self) -> Iterator[tuple[str, Scratch]]:
        """The arrays that are cut into bands, by the name of the argument."""
        for name in (*self._reads, self._writes):
            if name and (value := self[name]) is not None:
                yield name, value.scratch if isinstance(value, AddressTable) else value

    def private_arrays(self) -> list[tuple[str, Scratch]]:
        return [(name, self[name]) for name in self._private]

    def whole_inputs(self) -> list[Scratch]:
        """The arrays of which a band may read any part."""
        whole = self.scratches()
        for _, scratch in self.operands():
            whole.remove(scratch)
        return whole
