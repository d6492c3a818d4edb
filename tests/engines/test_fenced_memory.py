"""Training with every array between pages that cannot be touched, and with no memory shared between buffers.

A kernel that leaves its array then crashes. A buffer that is read too early holds NaN, and one that the usual
allocation overwrites too early gives other bits.
"""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

from tests.models import thinned
from workbench import Buffer, nn
from workbench._data.part import Samples
from workbench._engines.native import band_layout, shortcuts
from workbench._engines.native.session import NativeSession
from workbench._engines.protocol import SessionConfig, State, UpdateRule
from workbench._kernels.runtime import buffers, program, threads
from workbench._ops.norm import Scale
from workbench._pruning.policy import Edit, MagnitudeCuts

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")]
ADAMW = UpdateRule("adamw", weight_decay=0.01, beta1=0.9, beta2=0.999, eps=1e-8)
DENSITIES = np.array([1, 0.8, 0.55, 0.549, 0.25, 0.1, 0.099, 0.03])
"""One for each step. They pass through every layout, and the slight cuts leave gaps among the packed weights."""
HEAD = [nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(20), nn.BatchNorm(), nn.ReLU(), nn.Dense(5)]


def fenced(raw, shape, dtype):
    """An array of zeros whose last cache line is followed by a page that cannot be touched."""
    size = int(math.prod(shape)) * np.dtype(dtype).itemsize
    size += -size % 64
    end = mmap.PAGESIZE + size + -size % mmap.PAGESIZE
    pages = mmap.mmap(-1, end + mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for fence in (start, start + end):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return np.ndarray(shape, dtype, pages, end - size)


def allocate_apart(uses, overwrites):
    for used in uses:
        for scratch in used:
            if scratch.memory is None:
                scratch.pinned().array[:] = np.nan


def normed(*arguments, **options):
    return [nn.Conv(*arguments, padding="same", **options), nn.BatchNorm(), nn.ReLU()]


def gate(channels):
    return nn.Gate([nn.AdaptiveAvgPool(1), nn.Conv(4, 1), nn.ReLU(), nn.Conv(channels, 1), nn.Hardsigmoid()])


MODELS = {
    "residual": ([*normed(29, 3), nn.Residual([*normed(31, 3), *normed(29, 3)]), *normed(14, 3, stride=2)], (8, 7), 70),
    "separable": ([*normed(52, 1), *normed(52, 3, groups=52), *normed(60, 1), gate(60), nn.Conv(3, 1)], (7, 6), 66),
    "scaled": ([nn.Conv(9, 3), Scale(), nn.ReLU6(), *normed(9, 2, groups=9), nn.Residual(normed(9, 1))], (19,), 1100),
    "slotted": ([*normed(16, (3, 4)), *normed(20, 3, stride=2)], (9, 8), 70),
    "pooled": (
        [*normed(14, 2), nn.Conv(16, 1), nn.MaxPool(2), nn.BatchNorm(), *normed(16, 3, groups=16)],
        (4, 6, 4),
        3,
    ),
}


def regrown(mask, rng):
    """The mask with some of its live weights moved to other places."""
    live = np.flatnonzero(mask)
    pruned = np.flatnonzero(~mask)
    count = min(len(live), len(pruned)) // 4
    mask.flat[rng.choice(live, count, replace=False)] = False
    mask.flat[rng.choice(pruned, count, replace=False)] = True
    return mask


def prune_and_regrow(layers, grid, batch, frozen, *, hand_over):
    rng = np.random.default_rng(0)
    network = nn.Sequential([*layers, *HEAD]).build((*grid, 2))
    x = rng.normal(size=(80, *grid, 2)).astype(np.float32)
    samples = Samples(x, np.arange(80), rng.integers(5, size=80, dtype=np.int32))
    names = [node.name for node in network._graph.weighted if node.name not in frozen]
    targets = np.outer(DENSITIES, [network.params[name][Buffer.MASK].size for name in names]).astype(np.int64)
    cuts = MagnitudeCuts([{name: 1} for name in names], lambda first, stop: targets[first:stop])
    config = SessionConfig(network._graph, samples, batch, ADAMW, 0, cuts, frozen)
    session = NativeSession(config, State(network.params))
    losses = []
    for start, stop in ((0, 4), (4, 7), (7, 8)):
        batches = rng.integers(80, size=(stop - start, batch))
        losses.extend(session.train(start, batches, np.full(stop - start, 0.003))[0])
        weights = session.weights()
        session.apply(Edit({name: regrown(weights[name][1], rng) for name in names}))
        if hand_over:
            session = NativeSession(config, session.export())
    assert np.isfinite(losses).all()
    state = session.export()
    stores = {name: dict(store) for name, store in state.params.items()}
    return losses, stores, state.moments, session.evaluate(samples, with_outputs=True)


@pytest.mark.parametrize("frozen", [(), ("batch_norm_1", "conv_2")], ids=["trained", "frozen"])
@pytest.mark.parametrize("model", MODELS)
def test_fences_threads_pauses_and_the_order_of_bands_change_no_bit(model, frozen, monkeypatch):
    monkeypatch.setattr(shortcuts, "_TRANSPOSES", True)
    with threads.thread_limit(1):
        usual = prune_and_regrow(*MODELS[model], frozen, hand_over=False)
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setattr(buffers, "_aligned", fenced)
    monkeypatch.setattr(program, "allocate", allocate_apart)
    monkeypatch.setattr(band_layout, "_CACHED_BYTES", 0)  # Every other phase is then reversed, and all prefetch.
    np.testing.assert_equal(prune_and_regrow(*MODELS[model], frozen, hand_over=True), usual)


@pytest.mark.parametrize("density", [1, 0.2])
def test_a_large_image_has_more_shards_than_usual_and_room_for_them_all(density, monkeypatch):
    monkeypatch.setattr(shortcuts, "_TRANSPOSES", True)
    monkeypatch.setattr(buffers, "_aligned", fenced)
    layers = [*normed(8, 1), *normed(16, (2, 2)), *normed(16, 3, groups=16), *normed(16, 3), *HEAD[:2], nn.Dense(5)]
    network = thinned(nn.Sequential(layers).build((132, 132, 1)), density)
    x = np.random.default_rng(0).random((2, 132, 132, 1), dtype=np.float32)
    samples = Samples(x, np.arange(2), np.arange(2, dtype=np.int32))
    session = NativeSession(SessionConfig(network._graph, samples, 2, ADAMW, 0, None), State(network.params))
    losses, _ = session.train(0, np.tile(np.arange(2), (2, 1)), np.full(2, 0.001))
    assert losses[1] < losses[0]
