import dataclasses
import pickle

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import nn, optim
from workbench._engines.native.session import NativeEngine
from workbench._runs.folder import experiment_key

W, MASK = wb.Buffer.WEIGHTS, wb.Buffer.MASK


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setattr(NativeEngine, "open", lambda *_, **__: pytest.fail("bad input reached the engine"))


def edited(key, array):
    network = cases.plain_model().build((8, 2))
    network.params["dense_1"][key] = array
    return network


def regression(targets):
    return wb.Dataset(np.ones((100, 8, 2)), cases.scrambled(100 * targets).reshape(100, targets))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"model": [nn.Dense(3)]}, TypeError, "model .* must be an nn.Sequential or a Network"),
        (lambda: {"data": (np.ones((9, 2)), np.ones(9))}, TypeError, "must be a Dataset"),
        (lambda: {"steps": 10}, TypeError, r"steps \(10\) must be a Steps"),
        (lambda: {"optimizer": optim.AdamW}, TypeError, "optimizer .* must be one of"),
        (lambda: {"pruning": cases.CUBIC}, TypeError, r"write Pruning\(schedule\)"),
        (lambda: {"seed": -1}, ValueError, r"seed \(-1\)"),
        (lambda: {"epochs": 3}, TypeError, "no argument 'epochs'; it has model, data, steps"),
        (lambda: {"steps": wb.Steps(1, batch_size=321)}, ValueError, r"batch_size \(321\) .* samples \(320\)"),
        (lambda: {"model": nn.Sequential([nn.Flatten(), nn.Dense(2)])}, ValueError, "3 classes, .* width is 2"),
        (lambda: {"model": nn.Sequential([nn.Conv(3, 1)])}, ValueError, r"output has shape \(8, 3\)"),
        (lambda: {"model": nn.Sequential([nn.Flatten()])}, ValueError, "at least one Dense or Conv"),
        (lambda: {"model": cases.plain_model().build((16,))}, ValueError, r"shape \(16,\), but .* \(8, 2\)"),
        (lambda: {"model": edited(W, np.full((24, 16), np.nan))}, ValueError, "WEIGHTS of layer 'dense_1' holds NaN"),
        (lambda: {"model": edited(MASK, np.ones((16, 24), bool))}, ValueError, r"MASK .* shape \(24, 16\)"),
        (lambda: {"model": nn.Sequential([nn.Flatten(), nn.Dense(10**12)])}, ValueError, "would need .* GB"),
        (lambda: {"data": regression(2)}, ValueError, r"targets \(2\), .* width is 3"),
        (lambda: {"pruning": wb.Pruning(cases.CUBIC, exclude=["fc"])}, ValueError, "'fc'.*'dense_1', 'dense_2'"),
        (
            lambda: {
                "model": nn.Sequential([nn.Flatten(), nn.Dense(3), nn.BatchNorm()]),
                "steps": wb.Steps(1, batch_size=1),
            },
            ValueError,
            "at least 2 for the statistics of layer 'batch_norm_1'",
        ),
    ],
)
def test_a_bad_experiment_is_refused_when_built(no_engine, changes, error, message):
    good, bad = cases.experiment(), changes()
    with pytest.raises(error, match=message):
        good.replace(**bad)


@pytest.mark.parametrize(
    ("x", "message"),
    [(np.full((9, 16), np.nan), "finite"), (np.full((9, 16), np.inf), "finite"), (np.ones((0, 16)), "empty")],
)
def test_bad_data_never_becomes_an_experiment(no_engine, x, message):
    with pytest.raises(ValueError, match=message):
        cases.experiment().replace(data=wb.Dataset(x, np.arange(len(x)) % 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"progress": "yes"}, TypeError, r"progress \('yes'\)"),
        ({"until_step": 49}, ValueError, r"until_step \(49\) .* total_steps \(48\)"),
        ({"until_step": 0.5}, TypeError, r"until_step \(0.5\)"),
        ({"background": "no"}, TypeError, r"background \('no'\)"),
        ({"checkpoint": True}, TypeError, r"checkpoint \(True\) must be a file name"),
        ({"checkpoint": "."}, ValueError, "must name a file"),
        ({"checkpoint": "no/such/folder/run"}, FileNotFoundError, "folder that exists"),
    ],
)
def test_bad_options_are_refused_before_training(no_engine, options, error, message):
    with pytest.raises(error, match=message):
        cases.experiment().run(**options)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, lambda x: x.astype(np.float64), np.asfortranarray, lambda x: x.repeat(2, 0)[::2], read_only],
    ids=["list", "float64", "fortran", "sliced", "read-only"],
)
def test_any_kind_of_array_trains_to_the_same_bits(convert):
    experiment = cases.experiment()
    (x, y), (val_x, val_y) = experiment.data.train, experiment.data.validation
    data = wb.Dataset(convert(x), y.tolist(), validation=(convert(val_x), val_y))
    expected = experiment.run(progress=False)
    assert cases.result(experiment.replace(data=data).run(progress=False)) == cases.result(expected)
    assert expected.evaluate(convert(val_x), val_y)["loss"] == expected.history["val_loss"].iloc[-1]


def test_a_superbatch_defaults_to_the_whole_batches_of_one_pass():
    assert cases.experiment(steps=wb.Steps(5, batch_size=70)).total_steps == 5 * 4
    assert cases.experiment().total_steps == 48


def test_it_is_frozen_and_replace_makes_another():
    experiment = cases.experiment()
    with pytest.raises(dataclasses.FrozenInstanceError):
        experiment.seed = 1
    other = experiment.replace(seed=1)
    assert (experiment.seed, other.seed, other.pruning) == (0, 1, experiment.pruning)
    assert cases.bits(other.run(progress=False).network) != cases.bits(experiment.run(progress=False).network)


def test_it_starts_from_the_network_that_build_gives():
    run = cases.experiment(seed=5).run(progress=False, until_step=0)
    assert cases.bits(run.network) == cases.bits(cases.plain_model().build((8, 2), seed=5))


def test_a_starting_network_is_copied_and_its_masks_hold_without_pruning():
    network = cases.plain_model().build((8, 2))
    network.params["dense_1"][MASK][:12] = False
    before, experiment = cases.bits(network), cases.experiment(network, pruning=None)
    first = experiment.run(progress=False)
    assert cases.bits(network) == before
    assert not first.network.params["dense_1"][W][:12].any()
    assert set(first.history["sparsity"]) == {experiment.preview().final_sparsity} == {192 / 456}
    assert experiment.preview().cuts.empty
    network.params["dense_2"][W][...] = 0
    assert cases.result(experiment.run(progress=False)) == cases.result(first)


def test_other_classes_than_the_network_knows_get_a_warning():
    trained = cases.experiment().run(progress=False)
    x, y = trained.experiment.data.train
    others = wb.Dataset(x, np.where(y == "high", "top", y))
    with pytest.warns(UserWarning, match=r"\['high', 'low', 'mid'\], and .* \['low', 'mid', 'top'\]"):
        cases.experiment(trained.network).replace(data=others).run(progress=False)


def test_a_pickled_experiment_gives_the_same_run():
    experiment = cases.experiment(cases.plain_model().build((8, 2), seed=9))
    copy = pickle.loads(pickle.dumps(experiment))
    assert cases.result(copy.run(progress=False)) == cases.result(experiment.run(progress=False))


def test_the_key_changes_with_everything_that_decides_a_result():
    base = cases.experiment()
    changes = [
        {},
        {"seed": 1},
        {"data": cases.signals(salt=1)},
        {"steps": wb.Steps(4, batch_size=70)},
        {"optimizer": optim.RMSProp(0.1)},
        {"optimizer": optim.AdaGrad(0.1)},
        {"pruning": None},
        {"pruning": wb.Pruning(cases.CUBIC, criterion="lamp")},
        {"model": cases.stateful_model()},
        {"model": cases.plain_model().build((8, 2), seed=1)},
        {"model": cases.plain_model().build((8, 2), seed=2)},
    ]
    assert len({experiment_key(base.replace(**change)) for change in changes}) == len(changes)
    assert experiment_key(cases.experiment()) == experiment_key(base)
    assert experiment_key(base.replace(pruning=wb.Pruning(cases.CUBIC, criterion=cases.noisy_saliency))) is None
