"""Pruning inside real training runs."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import workbench as wb
from tests.models import lenet
from tests.pruning.helpers import Bench
from workbench import nn, optim
from workbench._data.part import Samples
from workbench._engines.native.session import NativeSession
from workbench._engines.protocol import SessionConfig, State, UpdateRule

Buffer = wb.Buffer
MLP = nn.Sequential([nn.Flatten(), nn.Dense(24), nn.ReLU(), nn.Dense(16), nn.ReLU(), nn.Dense(3)])
CNN = nn.Sequential(
    [
        *(nn.Conv(8, 3), nn.BatchNorm(), nn.Sigmoid()),
        nn.Residual([nn.Conv(8, 3, padding=1, groups=8), nn.BatchNorm(), nn.Tanh(), nn.Conv(8, 1)]),
        *(nn.MaxPool(2), nn.Flatten(), nn.Dense(12), nn.Sigmoid(), nn.Dense(8), nn.Tanh(), nn.Dense(3)),
    ]
)


def experiment(pruning, model=MLP, **options):
    x = np.random.default_rng(0).normal(size=(200, 10, 4)).astype(np.float32)
    data = wb.Dataset(x, x[:, 0, :3].argmax(axis=1))
    steps = wb.Steps(12, batch_size=16, batches_per_superbatch=1)
    return wb.Experiment(model, data, steps=steps, pruning=pruning, **options)


def train(plan, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(held at its floor|unreachable)")
        return plan.run(progress=False, **options)


def arrays(network, key):
    return {name: store[key] for name, store in network.params.items() if Buffer.MASK in store}


@pytest.mark.parametrize("allocation", ["global", "uniform", "erk", {"dense_2": 3}], ids=repr)
@pytest.mark.parametrize("seed", range(6))
def test_the_compiled_cut_and_pythons_give_the_same_masks(allocation, seed):
    bench = Bench(MLP, (10, 4), seed)
    for name, weights in bench.weights.items():
        bench.masks[name] &= bench.rng.random(weights.shape) < bench.rng.choice([0.2, 1, 1])
        weights[...] = weights.round(1 + seed % 3) * bench.rng.choice([1, 1, 0.01]) * bench.masks[name]  # many ties
    options = {"min_density": 0.15 * (seed % 2), "exclude": ["dense_3"] * (seed > 3)}
    pruner = bench.pruner(wb.Pruning(wb.Linear(0, 15, 1.0), allocation=allocation, **options))
    samples = Samples(np.zeros((1, 10, 4), np.float32), np.zeros(1, np.int64), np.zeros(1, np.int32))
    assignment = SessionConfig(bench.graph, samples, 1, UpdateRule("sgd"), 0, pruner.magnitude_cuts)
    session = NativeSession(assignment, State(bench.params))
    for step in pruner.steps:
        session.train(step, np.zeros((1, 1), np.int64), np.zeros(1))  # At a rate of 0, only the cut changes anything.
        bench.cut(pruner, step)
        np.testing.assert_equal({name: mask for name, (_, mask) in session.weights().items()}, bench.masks)


@pytest.mark.parametrize("allocation", ["global", "erk"])
def test_a_run_is_the_same_whichever_makes_the_cuts(allocation):
    compiled = wb.Pruning(wb.Cubic(1, 9, 0.9), allocation=allocation)
    in_python = compiled.replace(criterion=lambda layer: np.abs(layer.weights))
    one, other = (train(experiment(pruning)).network for pruning in (compiled, in_python))
    np.testing.assert_equal(arrays(one, Buffer.WEIGHTS), arrays(other, Buffer.WEIGHTS))


@pytest.mark.parametrize("criterion", ["magnitude", "lamp", "taylor", "wanda", "random"])
@pytest.mark.parametrize("pattern", ["unstructured", "channel", wb.Block(1, 4), wb.NM()], ids=repr)
def test_the_previews_counts_are_the_runs(criterion, pattern):
    pruning = wb.Pruning(wb.Cubic(0, 9, 0.7), criterion=criterion, pattern=pattern, allocation="uniform")
    plan = experiment(pruning)
    np.testing.assert_allclose(train(plan).history["sparsity"][:10], plan.preview().cuts["sparsity"], rtol=1e-12)


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1, momentum=0.9), optim.AdamW(0.01)], ids=repr)
@pytest.mark.parametrize("criterion", ["magnitude", "lamp"])
def test_momentum_does_not_revive_a_cut_weight(optimizer, criterion):
    run = train(experiment(wb.Pruning(wb.OneShot(4, 0.5), criterion=criterion), optimizer=optimizer), until_step=5)
    masks = arrays(run.network, Buffer.MASK)
    for step in range(6, 13):
        run.resume(progress=False, until_step=step)
        for name, weights in arrays(run.network, Buffer.WEIGHTS).items():
            np.testing.assert_array_equal(weights != 0, masks[name])


@pytest.mark.parametrize("exclude", [[], ["dense_3"], ["conv_2"]], ids=repr)
def test_a_removed_channels_bias_and_norm_stay_zero(exclude):
    pruning = wb.Pruning(wb.Linear(2, 6, 0.6), pattern="channel", allocation="uniform", exclude=exclude)
    network = train(experiment(pruning, CNN, optimizer=optim.AdamW(0.01))).network
    gone = {name: ~mask.reshape(len(mask), -1).any(axis=1) for name, mask in arrays(network, Buffer.MASK).items()}
    assert gone["dense_1"].any()
    assert gone["conv_1"].any() != ("conv_2" in exclude)
    assert all(network.params[name][Buffer.MASK].all() for name in exclude)
    for name, bias in arrays(network, Buffer.BIAS).items():
        np.testing.assert_array_equal(bias == 0, gone[name])
    for name in ("batch_norm_1", "batch_norm_2"):
        for key in (Buffer.WEIGHTS, Buffer.BIAS):
            np.testing.assert_array_equal(network.params[name][key] == 0, gone["conv_1"])


def test_a_sparse_network_keeps_its_masks_and_prunes_on():
    sparse = train(experiment(wb.Pruning(wb.OneShot(2, 0.5), criterion="random"))).network
    run = train(experiment(wb.Pruning(wb.Linear(0, 8, 0.75)), sparse))
    assert run.history["sparsity"].tolist()[:6] == [0.5] * 6
    assert run.network.sparsity == 0.75
    for name, mask in arrays(run.network, Buffer.MASK).items():
        assert (mask <= sparse.params[name][Buffer.MASK]).all()


def test_lottery_ticket_rewinding():
    plan = experiment(wb.Pruning(wb.Cubic(4, 10, 0.75)))
    run = train(plan, until_step=2)
    ticket = run.network
    masks = arrays(run.resume(progress=False).network, Buffer.MASK)
    for name, mask in masks.items():
        ticket.params[name][Buffer.MASK][...] = mask
    retrained = train(plan.replace(model=ticket, pruning=None)).network
    assert retrained.sparsity == 0.75
    for name, weights in arrays(retrained, Buffer.WEIGHTS).items():
        np.testing.assert_array_equal(weights != 0, masks[name])
        assert (weights != ticket.params[name][Buffer.WEIGHTS])[masks[name]].all()


def fail(layer):
    raise KeyError("no such score")


@pytest.mark.parametrize("fault", [fail, lambda layer: layer.weights * np.nan, lambda layer: layer.weights[0]])
def test_a_faulty_criterion_stops_the_run_at_its_last_good_state(fault):
    def criterion(layer):
        return fault(layer) if (layer.step, layer.name) == (7, "dense_2") else np.abs(layer.weights)

    schedule = wb.Piecewise({3: 0.25, 7: 0.5})
    run = experiment(wb.Pruning(schedule, criterion=criterion)).run(progress=False, background=True)
    with pytest.raises(ValueError, match="step 7, layer 'dense_2'"):
        run.wait()
    assert (run.status, run.step) == ("failed", 7)
    sound = train(experiment(wb.Pruning(schedule)), until_step=7)
    np.testing.assert_equal(arrays(run.network, Buffer.WEIGHTS), arrays(sound.network, Buffer.WEIGHTS))


def test_warnings_reach_the_user():
    with pytest.warns(UserWarning, match="sparsity will reach 25.00%, not 50.00%"):
        experiment(wb.Pruning(wb.Linear(0, 24, 0.5))).run(progress=False)
    network = MLP.build((10, 4))
    network.params["dense_3"][Buffer.WEIGHTS] *= 1e-6
    with pytest.warns(UserWarning, match="'dense_3' is held at its floor"):
        experiment(wb.Pruning(wb.OneShot(0, 0.5)), network).run(progress=False)


def test_a_95_percent_sparse_file_is_at_most_a_tenth_of_the_dense_one(tmp_path):
    for name, sparsity in [("dense", 0), ("sparse", 0.95)]:
        bench = Bench(*lenet()).prune(sparsity, criterion="random")
        wb.Network(bench.graph, bench.params).save(tmp_path / name)
    assert (tmp_path / "sparse").stat().st_size <= (tmp_path / "dense").stat().st_size / 10


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_copies_of_a_pruned_network_are_independent(clone):
    network = train(experiment(wb.Pruning(wb.OneShot(2, 0.75)))).network
    x = np.ones((2, 10, 4), np.float32)
    before = network.predict(x)
    copied = clone(network)
    np.testing.assert_array_equal(copied.predict(x), before)
    copied.params["dense_3"][Buffer.MASK][...] = False
    assert not np.array_equal(copied.predict(x), before)
    np.testing.assert_array_equal(network.predict(x), before)
