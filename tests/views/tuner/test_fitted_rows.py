"""That the row, the chart, the verdict, the report and the files of a fitted model agree."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import press, row, small_experiment, text, train
from workbench import nn
from workbench._data.variants import with_test_from_validation
from workbench._runs.experiment import record_of
from workbench._views.tuner.jobs import files, studies
from workbench._views.tuner.model import run_list

pytest.importorskip("optuna")
BUDGET = wb.Budget(multiplies=150)
X = np.random.default_rng(0).normal(size=(1000, 60))
DATA = wb.Dataset(X, X[:, 0] * X[:, 1] > 0)  # A dense model that fits has two units, which are too few for this.


pytestmark = pytest.mark.slow


@pytest.fixture
def wide():
    """Its last layer is excluded, so that a run's own sparsity is not that of its network."""
    model = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(2)])
    pruning = wb.Pruning(wb.Cubic(30, 70, 0.8), exclude=["dense_2"])
    return small_experiment(model=model, data=DATA, pruning=pruning, seed=1)


@pytest.fixture
def fitted(make_tuner, wide, tmp_path, monkeypatch):
    monkeypatch.setattr(studies, "FIT_TRIALS", 3)
    tuner = make_tuner(wide, budget=BUDGET, directory=tmp_path / "runs")
    press(tuner, "fit")
    return tuner


def test_everything_shows_the_figures_of_the_verdict(fitted, make_tuner, wide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = fitted.runs["best fit"].network
    true = network.quantize(DATA).evaluate(*with_test_from_validation(DATA).test)["accuracy"]
    assert fitted.runs["best fit"].history["sparsity"].iloc[-1] > network.sparsity + 0.01
    for tuner in (fitted, make_tuner(wide, budget=BUDGET, directory="runs")):
        figures, verdict = tuner.table.set_index("label").loc["best fit"], text(tuner._panel.status.remarks)
        assert (figures["sparsity"], figures["val_accuracy"]) == (network.sparsity, true)
        assert f"its accuracy is {true:.1%} on 100 held-out" in verdict
        original = float(re.search(r"The original has ([\d.]+)%", verdict)[1]) / 100
        assert figures["vs_dense"] == pytest.approx(true - original, abs=6e-4)
        assert f"{figures['multiplies']} of 150 multiplies" in verdict
        assert tuner._panel.charts.schedule.focus.y.max() == pytest.approx(network.sparsity, abs=1e-6)
        assert true in tuner._panel.trade_off.finals.y
        assert tuner._panel.trade_off.gaps.y[-1].tolist() == pytest.approx([true, original, original], abs=6e-4)
        tuner.report("report.html")
        report = (tmp_path / "report.html").read_text(encoding="utf-8").replace("&nbsp;", " ")
        for shown in (text(row(tuner, "best fit").cells), report):
            assert all(it in shown for it in (f"{network.sparsity:.1%}", f"{100 * figures['vs_dense']:+.2f} pt"))
            assert f"{tuner.runs['best fit'].history['sparsity'].iloc[-1]:.1%}" not in shown
    press(fitted, "export")
    assert f"Export C: In int8 its accuracy is {true:.2%}" in text(fitted._panel.status.remarks)


def test_the_row_the_file_the_code_and_the_verdict_describe_the_network_that_shrink_found(fitted, wide, tmp_path):
    run, found = fitted.runs["best fit"], wb.shrink(wide, BUDGET, trials=3, progress=False)
    files.save_chosen(fitted._state, str(tmp_path / "saved"), network=True)
    saved, names = wb.load_network(tmp_path / "saved"), {"data": DATA, "network": run.experiment.model}
    exec(fitted.code(), names)
    assert run.experiment.seed == found.best.seed != wide.seed
    assert saved.params == run.network.params == names["run"].network.params == found.best.run().network.params
    assert saved.compact().params == found.network.params
    assert fitted.table.set_index("label").loc["best fit", "sparsity"] == saved.sparsity


def test_the_verdict_gives_both_sizes_of_a_network_that_compacts(make_tuner, wide):
    start = wb.prune(wide.model.build((60,)), 0.75, pattern="channel")
    tuner = make_tuner(wide.replace(model=start), budget=wb.Budget(multiplies=5000))
    press(tuner, "fit")
    sparsity = tuner.table.set_index("label").loc["narrow dense", "sparsity"]
    assert sparsity == tuner.chosen.network.sparsity == 0.75
    verdict = text(tuner._panel.status.remarks)
    assert "992 weights in width 64, 75.0% sparse" in verdict
    assert "992 weights in width 16" in verdict


def test_under_another_budget_it_loses_its_name_and_verdict_until_its_own_returns(fitted, make_tuner, wide, tmp_path):
    verdict = text(fitted._panel.status.remarks)
    for limit, words in ((60, "is over the present one"), (400, "may not be the best")):
        tuner = make_tuner(wide, budget=wb.Budget(multiplies=limit), directory=tmp_path / "runs")
        assert set(tuner.runs) == {"dense", "earlier fit", "earlier dense"}
        remarks = text(tuner._panel.status.remarks)
        assert "earlier fit, Fit the budget: It was found for a budget of 150 multiplies" in remarks
        assert words in remarks
        assert "best model that fits" not in remarks
        row(tuner, "earlier fit").pin.click()  # This saves it again.
    again = make_tuner(wide, budget=BUDGET, directory=tmp_path / "runs")
    assert (list(again.runs), text(again._panel.status.remarks)) == (list(fitted.runs), verdict)

    entry = again._state.runs.chosen
    del record_of(entry.run).notes["tuner"]["fit"]  # as earlier releases saved it
    entry.run.save(tmp_path / "runs" / entry.file_name)
    (tmp_path / "runs" / entry.file_name).with_suffix(".json").unlink()
    assert "best fit" in make_tuner(wide, budget=BUDGET, directory=tmp_path / "runs").runs
    lower = make_tuner(wide, budget=wb.Budget(multiplies=60), directory=tmp_path / "runs")
    assert "earlier fit, Fit the budget: It was found for an earlier budget" in text(lower._panel.status.remarks)


def test_a_run_that_is_dropped_from_the_table_keeps_its_file(make_tuner, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_UNPINNED", 2)
    tuner = make_tuner(experiment, directory=tmp_path)
    files = [train(tuner, final_sparsity=sparsity).file_name for sparsity in (0.3, 0.4, 0.5)]
    assert list(tuner.runs) == list(make_tuner(experiment, directory=tmp_path).runs) == ["dense", "run 2", "run 3"]
    assert wb.load_run(tmp_path / files[0]).experiment.pruning.schedule.final_sparsity == 0.3
