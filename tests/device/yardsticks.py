"""Well-known models, and what their C must reach."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests import models
from tests.graphs import network_of
from workbench import Buffer
from workbench._ops.containers import build_graph


class Yardstick(NamedTuple):
    make: Callable
    cmsis_instructions: int
    """Of Arm's CMSIS-NN (commit 99f736a6) on the dense int8 model: GCC 12.2, the better of -O2 and -Ofast."""
    gains: dict[float, float]
    """By sparsity: how many times fewer instructions the C must take."""
    flash_bytes: int
    """At 90%, like the arena."""
    arena_bytes: int | None = None


YARDSTICKS = {
    "MLP": Yardstick(models.lenet, 520_000, {0.9: 2.7, 0.95: 5}, 66_000),
    "CNN": Yardstick(models.small_cnn, 3_684_000, {0.9: 3.5}, 52_000),
    "DS-CNN": Yardstick(models.ds_cnn, 7_570_000, {0.9: 3}, 17_000, 20_000),
    "ResNet-8": Yardstick(models.resnet8, 29_700_000, {0.9: 3.5}, 27_000, 56_000),
}


def evenly_pruned(make, sparsity):
    """A network whose every layer is that sparse, and samples for it.

    As far as its weights go round, every channel is written and read. That is the costliest case: a channel that
    training leaves empty takes no flash and no time.
    """
    network, rng = network_of(build_graph(*make())), np.random.default_rng(0)
    for store in network.params.values():
        if Buffer.MASK in store:
            mask = store[Buffer.MASK]
            ranks = rng.random(mask.shape).reshape(len(mask), -1, mask.shape[-1])
            rows, taps, channels = ranks.shape
            spread = np.arange(max(rows, channels))
            ranks[spread % rows, rng.integers(taps, size=len(spread)), rng.permutation(spread) % channels] -= 1
            mask.flat = ranks.ravel().argsort().argsort() < round((1 - sparsity) * mask.size)
    return network, rng.normal(size=(16, *network._graph.input_shape)).astype(np.float32)
