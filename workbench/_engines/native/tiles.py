"""Activations, stored as (tile, *spatial, channel, lane) with 64 samples in a tile, and the loader that fills them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._kernels.layers.batch_packing import FIRST_SAMPLE, ITEM_BYTES, SKIPS_PACKING, PackBatch, pack_batch
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall, task_count

_MOST_STEPS = 1024
_MOST_SAMPLES = 2**17
_MOST_STAGED_BYTES = 2**24
_SAMPLES_FOR_DENSITY = 64


def tile_count(batch: int) -> int:
    return -(-batch // LANES)


@dataclass(frozen=True)
class Tiles:
    """A layer's output or its gradient. The hooks fuse the next layer's work into the kernel that writes it."""

    buffer: Scratch
    fuse_relu: Callable[[], None] | None = None
    fuse_relu_gradient: Callable[[Scratch], None] | None = None
    """Takes the ReLU's output, and zeroes the gradient where that is not positive."""
    fuse_sums: Callable[..., None] | None = None
    """Takes a batch norm's arrays of sums by name, and fills them. A gradient then goes through its activation too."""
    source: KernelCall | None = None
    """The lazy stage that writes the buffer. A reader may do its work instead."""

    @classmethod
    def written_by(cls, call: KernelCall, buffer: Scratch) -> "Tiles":
        """The tiles that a call writes, where the call's kernel can fuse both a ReLU and its gradient."""
        return cls(buffer, lambda: call.set(fuse_relu=True), lambda output: call.set(relu_output=output))

    def source_for(self, kernel: Kernel[Any], shape: Shape) -> KernelCall | None:
        """The source, if it is a call of that kernel on tiles of that shape, and nobody will look at the buffer."""
        source = self.source
        is_suited = source and source.kernel is kernel and source["channels"] == shape[-1]
        return source if is_suited and self.buffer.memory is None else None

    def shared(self) -> "Tiles":
        """The same tiles without the hooks, for several readers, none of which may change them."""
        return Tiles(self.buffer, source=self.source)

    def read(self, batch: int, shape: Shape) -> Floats:
        lanes_last = self.buffer.array.reshape(-1, math.prod(shape), LANES)
        return np.array(lanes_last.transpose(0, 2, 1), order="C").reshape(-1, *shape)[:batch]

    def write(self, samples: Floats) -> None:
        padded = np.zeros((tile_count(len(samples)) * LANES, samples[0].size), np.float32)
        padded[: len(samples)] = samples.reshape(len(samples), -1)
        self.buffer.array[:] = padded.reshape(-1, LANES, samples[0].size).transpose(0, 2, 1).ravel()


def _readable_in_place(source: NDArray[Any]) -> bool:
    return isinstance(source, np.ndarray) and source.dtype in (np.uint8, np.float32) and source.flags.c_contiguous


class BatchLoader:
    """Loads batches: it has the tables for the steps of one run of a program, and the call that packs each batch."""

    def __init__(self, input_shape: Shape, batch: int) -> None:
        self.batch = batch
        self._shape = input_shape
        self._features = math.prod(input_shape)
        self.capacity = max(1, min(_MOST_STEPS, _MOST_SAMPLES // batch))
        self.counts = np.zeros(self.capacity, np.int64)
        self._rows = np.zeros((self.capacity + 1) * batch, np.int64)  # A step prefetches the next one's samples.
        tiles = tile_count(batch)
        self.tiles = Tiles(Scratch(tiles * self._features * LANES))
        cycles = 30 * tiles * self._features
        blocks = -(-task_count(cycles, tiles * self._features) // tiles)
        self._sample_table = np.zeros(FIRST_SAMPLE + tiles * LANES, np.int64)
        self.skips_packing_below = 0
        """The percentage of nonzero inputs below which the first layer reads the source, and not the tiles."""
        arguments = PackBatch(
            None, self._features, self._rows, batch, self.counts, self.tiles.buffer, blocks, self._sample_table
        )
        self.call = KernelCall(pack_batch, arguments, tiles * blocks, cycles)

    def sample_table_of(self, buffer: Scratch) -> NDArray[np.int64] | None:
        """The table of the addresses of a step's samples, if the buffer is the network's input."""
        return self._sample_table if buffer is self.tiles.buffer else None

    def steps_at_once(self, source: NDArray[Any]) -> int:
        """The most steps that one `load` may queue. They are fewer if the source must be converted first."""
        if _readable_in_place(source):
            return self.capacity
        return max(1, min(self.capacity, _MOST_STAGED_BYTES // (4 * self._features * self.batch)))

    def load(self, source: NDArray[Any], rows: NDArray[np.int64]) -> int:
        """Queue those rows, a batch to a step, the last perhaps short. Returns the number of steps."""
        if source.shape[1:] != self._shape:
            raise ValueError(f"x (samples of shape {source.shape[1:]}) must have the model's shape, {self._shape}")
        if rows.min() < 0 or rows.max() >= len(source):
            raise IndexError(f"rows ({rows.min()} to {rows.max()}) must lie among the {len(source)} samples")
        if not _readable_in_place(source):
            source = np.asarray(source[rows], np.uint8 if source.dtype == np.uint8 else np.float32, order="C")
            rows = np.arange(len(source), dtype=np.int64)
        steps = -(-len(rows) // self.batch)
        self._rows[: len(rows)] = rows
        self.counts[:steps] = self.batch
        self.counts[steps - 1] = len(rows) - (steps - 1) * self.batch
        self.call.set(source=source)
        self._sample_table[ITEM_BYTES] = source.itemsize
        if self.skips_packing_below:
            sampled = source[rows[:_SAMPLES_FOR_DENSITY]]
            is_sparse = 100 * np.count_nonzero(sampled) < self.skips_packing_below * sampled.size
            self._sample_table[SKIPS_PACKING] = is_sparse
        return steps

    def release(self) -> None:
        """Drop the reference to the user's data."""
        self.call.set(source=None)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """Each step's key for dropout."""
        return np.zeros(self.capacity, np.uint64)

    def set_keys(self, seed: int, first_step: int, steps: int) -> None:
        """Set each key to SplitMix64 of (seed, step), if a layer has asked for the keys."""
        if "keys" not in vars(self):
            return
        start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        keys = start + np.arange(first_step, first_step + steps, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
        self.keys[:steps] = keys
