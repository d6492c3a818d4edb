"""That a study's printed scores are true of new data, and that a replay warns as the first time did."""

import re
import warnings

import numpy as np
import pytest

import workbench as wb
from tests.studies import small
from workbench import nn, optim
from workbench._data.variants import with_test_from_validation

pytest.importorskip("optuna")
BUDGET = wb.Budget(multiplies=150)
QUICK = {"trials": 4, "seeds": 1, "progress": False}


def printed_accuracy(found):
    return re.search(r"accuracy is (\d+\.\d+%)", str(found))[1]


@pytest.mark.slow
def test_without_test_data_shrink_quotes_validation_samples_that_had_no_say():
    data = small.data()
    halves = with_test_from_validation(data)
    found = wb.shrink(small.experiment(data=data), BUDGET, **QUICK)
    true = found.network.quantize(data).evaluate(*halves.test)["accuracy"]
    assert f"accuracy is {true:.1%} on 32 held-out validation samples" in str(found)
    assert printed_accuracy(found) == f"{true:.1%}"

    x, y = halves.test
    wrong = wb.Dataset(*data.train, validation=halves.validation, test=(x, (y + 1) % 3))
    other = wb.shrink(small.experiment(data=wrong), BUDGET, **QUICK)
    assert other.table.equals(found.table)
    np.testing.assert_array_equal(other.network.predict(x), found.network.predict(x))
    assert float(printed_accuracy(other)[:-1]) < 33 < 100 * true
    np.testing.assert_array_equal(found.best.run(progress=False).network.compact().predict(x), found.network.predict(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*On the validation data the model")
def test_a_starting_network_that_knows_its_training_rows_by_heart_gains_nothing():
    rng = np.random.default_rng(0)
    data = wb.Dataset(rng.normal(size=(500, 12)), rng.permutation(500) % 2, validation=0.8)
    first = small.experiment(model=nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(2)]), data=data, pruning=None)
    network = first.replace(steps=wb.Steps(60, batch_size=32)).run(progress=False).network
    assert network.evaluate(*data.train)["accuracy"] > 0.95
    found = wb.shrink(first.replace(model=network), wb.Budget(multiplies=600), **QUICK)
    assert float(printed_accuracy(found)[:-1]) < 58


@pytest.mark.slow
def test_a_test_set_that_is_also_the_validation_set_is_divided():
    data = small.data()
    twice = wb.Dataset(*data.train, validation=data.validation, test=data.validation)
    assert "on 32 held-out validation samples" in str(wb.shrink(small.experiment(data=twice), BUDGET, **QUICK))


@pytest.mark.slow
def test_a_metric_without_a_value_on_the_test_data_gives_way_to_the_loss():
    data = small.data()
    x, y = small.data(rows=400).validation
    lacking = wb.Dataset(*data.train, validation=data.validation, test=(x[y > 0], y[y > 0]))
    found = wb.shrink(small.experiment(data=lacking, metrics=["roc_auc"]), BUDGET, **QUICK)
    assert re.search(r"its loss is \d", str(found))


def test_too_few_validation_samples_are_refused_with_the_remedy():
    x, y = small.data().train
    experiment = small.experiment(data=wb.Dataset(x[1:], y[1:], validation=(x[:1], y[:1])))
    with pytest.raises(ValueError, match=r"its 1 validation sample cannot both .* test=0\.2"):
        wb.shrink(experiment, BUDGET)


@pytest.mark.slow
def test_a_search_reports_its_gain_on_the_test_data_and_says_when_there_is_none():
    poor, test = wb.Pruning(wb.OneShot(40, 0.8)), small.data(rows=100).train
    found, untested = (
        wb.search(small.experiment(pruning=poor, data=small.data(test=it)), trials=3, seeds=2, progress=False)
        for it in (test, None)
    )
    losses = {key: run.evaluate(*test)["loss"] for key, run in found.confirmation.runs.items()}
    gain = np.mean([losses["best", seed] - losses["original", seed] for seed in (2, 3)])
    assert f"test loss {gain:+#.3g}," in str(found)
    assert "on 80 test samples" in str(found)
    assert found.plot().axes[2].get_ylabel() == "test loss"
    assert "on the 64 validation samples that chose it" in str(untested)
    assert small.without_times(found.table).equals(small.without_times(untested.table))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*On the validation data the model")
def test_of_all_its_runs_shrink_repeats_only_what_quantize_says_of_the_winner(monkeypatch):
    def cause(quantized):
        return [f"int8 gives {quantized.predict(np.ones((1, 12)))}"]

    monkeypatch.setattr("workbench._studies.shrink.trials.warnings_of", cause)
    with pytest.warns(UserWarning, match="int8 gives") as caught:
        found = wb.shrink(small.experiment(), BUDGET, **QUICK)
    (own,) = cause(found.network.quantize(small.data()))
    assert [str(it.message) for it in caught if "int8" in str(it.message)] == [f"For the best model: {own}"]
    assert own in str(found)


STUDIES = {
    "sweep": lambda experiment, **options: wb.sweep(experiment, {"a": None, "b": None, "c": small.cubic()}, **options),
    "frontier": lambda experiment, **options: wb.frontier(experiment, [0.5], **options),
    "search": lambda experiment, **options: wb.search(experiment, trials=1, **options),
    "shrink": lambda experiment, **options: wb.shrink(experiment, BUDGET, trials=2, **options),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STUDIES)
def test_a_replayed_or_resumed_study_says_and_warns_the_same(kind, tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 12))
    y = np.where(np.arange(600) % 15, x[:, 0] > 0, 2)  # Nothing tells class 2.
    experiment = small.experiment(data=wb.Dataset(x, y), optimizer=optim.AdamW(1e-2))

    def told():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = STUDIES[kind](experiment, seeds=2, directory=tmp_path, progress=False)
        return str(result), [str(it.message) for it in caught]

    first = text, warned = told()
    assert "never predicts 2" in text
    assert "never predicts 2" in warned[0]
    assert told() == first
    for path in sorted(tmp_path.iterdir())[::2]:
        path.unlink()
    assert told() == first
