"""The compiled cut against a sort, and the promise that bits depend on nothing but the seed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import thinned
from workbench import Buffer, nn
from workbench._data.part import Samples
from workbench._engines.native.session import NativeSession
from workbench._engines.protocol import SessionConfig, State, UpdateRule
from workbench._kernels.runtime import threads
from workbench._pruning.policy import MagnitudeCuts

ADAMW = UpdateRule("adamw", weight_decay=0.01, beta1=0.9, beta2=0.999, eps=1e-8)


def session_for(graph, state, groups, targets, rule=ADAMW, x_type=np.float32):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, *graph.input_shape)).astype(np.float32).astype(x_type)
    samples = Samples(x, rng.permutation(300), rng.integers(3, size=300, dtype=np.int32))
    cuts = MagnitudeCuts(groups, lambda first, stop: targets[first:stop])
    return NativeSession(SessionConfig(graph, samples, 130, rule, 5, cuts), state), samples


@pytest.mark.slow
@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    density=st.sampled_from([1.0, 0.7, 0.3, 0.05]),
    levels=st.sampled_from([1, 4, 10**6]),
    floors=st.tuples(*[st.integers(0, 150)] * 3),
    share=st.floats(0, 1.1),
)
def test_the_compiled_cut_matches_a_sort(seed, density, levels, floors, share):
    rng = np.random.default_rng(seed)
    network = thinned(nn.Sequential([nn.Dense(9), nn.Dense(30), nn.Dense(3)]).build((210,)), density, seed)
    ranked = []
    for layer, (store, floor) in enumerate(zip(network.params.values(), floors, strict=True)):
        store[Buffer.WEIGHTS][...] = rng.integers(-levels, levels + 1, store[Buffer.WEIGHTS].shape) / (1 + seed * layer)
        sizes = np.abs(store[Buffer.WEIGHTS]).ravel()
        live = sorted((-sizes[flat], layer, flat) for flat in np.flatnonzero(store[Buffer.MASK]))
        ranked += [(rank >= floor, *weight) for rank, weight in enumerate(live)]
    target = int(share * len(ranked))
    survivors = sorted(ranked)[: max(target, sum(not weight[0] for weight in ranked))]

    groups = [dict(zip(network.params, floors, strict=True))]
    session, _ = session_for(network._graph, State(network.params), groups, np.array([[target]]), UpdateRule("sgd"))
    _, (alive,) = session.train(0, np.arange(130)[None], np.zeros(1))  # At a rate of 0, only the cut changes anything.
    for layer, (name, (weights, mask)) in enumerate(session.weights().items()):
        assert np.flatnonzero(mask).tolist() == sorted(flat for *_, owner, flat in survivors if owner == layer)
        np.testing.assert_array_equal(weights, network.params[name][Buffer.WEIGHTS] * mask)
        assert alive[layer] == mask.sum()


def train_through_every_layout(pauses=(), *, hand_over=False, x_type=np.float32):
    """Cuts come in pairs: a deep one, then a slight one that leaves gaps among the packed weights."""
    body = [nn.Conv(24, 3, stride=2, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv(24, 3, padding=1, groups=24)]
    layers = [nn.Conv(16, 3), nn.ReLU(), nn.Residual(body, shortcut=[nn.Conv(24, 1, stride=2)]), nn.MaxPool(2)]
    network = nn.Sequential([*layers, nn.Flatten(), nn.Dropout(0.2), nn.Dense(150), nn.ReLU(), nn.Dense(3)]).build(
        (10, 10, 2)
    )
    graph = network._graph
    total = network.summary().weights.sum()
    groups = [{node.name: 1 for node in graph.weighted}]
    steps = 16
    batches = np.random.default_rng(1).integers(300, size=(steps, 130))
    targets = np.geomspace(total, total / 50, steps).astype(np.int64)[:, None]
    targets[1::2] = targets[::2] - 3
    targets[::5] = -1
    session, samples = session_for(graph, State(network.params), groups, targets, x_type=x_type)
    results = []
    for start, stop in zip((0, *pauses), (*pauses, steps), strict=True):
        results.append(session.train(start, batches[start:stop], np.full(stop - start, 0.01)))
        if pauses:
            session.probe(stop, batches[0])
        if hand_over:
            session, _ = session_for(graph, session.export(), groups, targets)
    losses, alive = (np.concatenate(part) for part in zip(*results, strict=True))
    assert alive.sum(axis=1).tolist() == np.minimum.accumulate(np.where(targets < 0, total, targets)).ravel().tolist()
    state = session.export()
    stores = {name: dict(store) for name, store in state.params.items()}
    return losses, alive, session.evaluate(samples, with_outputs=True), stores, state.moments


@pytest.fixture(scope="module")
def uninterrupted():
    with threads.thread_limit(1):
        return train_through_every_layout()


@pytest.mark.parametrize("count", [2, 3, 16])
def test_bits_do_not_depend_on_threads(uninterrupted, monkeypatch, count):
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", count)
    assert threads.thread_count() == count
    np.testing.assert_equal(train_through_every_layout(), uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("hand_over", [False, True])
def test_bits_do_not_depend_on_pauses_or_probes(uninterrupted, hand_over):
    np.testing.assert_equal(train_through_every_layout(range(1, 16), hand_over=hand_over), uninterrupted)


def test_bits_do_not_depend_on_whether_samples_are_staged(uninterrupted):
    np.testing.assert_equal(train_through_every_layout(x_type=np.float64), uninterrupted)


def test_pruned_weights_and_their_moments_are_exactly_zero(uninterrupted):
    *_, stores, moments = uninterrupted
    for name in ("conv_1", "conv_2", "dense_1", "dense_2"):
        pruned = ~stores[name][Buffer.MASK]
        assert pruned.any()
        assert not stores[name][Buffer.WEIGHTS][pruned].any()
        assert not moments[name, Buffer.WEIGHTS][:, pruned].any()
