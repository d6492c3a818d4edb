"""Activations, kept as (tile, *spatial, channel, lane): 64 samples a tile, and the sample innermost."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench._engine.packed import Floats
from workbench._kernels.buffers import Scratch
from workbench._kernels.processor import LANES
from workbench._kernels.program import Call
from workbench._model.sizes import Shape


def tile_count(batch: int) -> int:
    return -(-batch // LANES)


@dataclass(frozen=True)
class Tiles:
    """A layer's output or its gradient. The hooks let a ReLU ask the kernel that writes it to do the ReLU's work."""

    buffer: Scratch
    rectify: Callable[[], None] | None = None
    gate: Callable[[Scratch], None] | None = None

    @classmethod
    def written_by(cls, call: Call, buffer: Scratch) -> "Tiles":
        return cls(buffer, lambda: call.set(rectify=True), lambda output: call.set(gate=output))

    def shared(self) -> "Tiles":
        """For several readers, none of which may change it."""
        return Tiles(self.buffer)

    def read(self, batch: int, shape: Shape) -> Floats:
        lanes_last = self.buffer.array.reshape(-1, math.prod(shape), LANES)
        return np.array(lanes_last.transpose(0, 2, 1), order="C").reshape(-1, *shape)[:batch]

    def write(self, samples: Floats) -> None:
        padded = np.zeros((tile_count(len(samples)) * LANES, samples[0].size), np.float32)
        padded[: len(samples)] = samples.reshape(len(samples), -1)
        self.buffer.array[:] = padded.reshape(-1, LANES, samples[0].size).transpose(0, 2, 1).ravel()
