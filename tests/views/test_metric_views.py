"""Metrics in progress, plots and the Tuner."""

import io

import numpy as np
import pytest

import workbench as wb
from tests.training.tasks import experiment, outcome, trained
from tests.views.tuner import helpers
from workbench import nn
from workbench._progress.progress_widget import ProgressPanel
from workbench._progress.terminal import TerminalView
from workbench._views.widget_tools import Chart, close_all

ODD = "<b>$\\x{$"
METRICS = ["worst_recall", {ODD: lambda y, outputs: -12.5}]
PRUNING = wb.Pruning(wb.Cubic(10, 50, 0.5))


def test_progress_has_a_column_for_each_metric():
    view, panel = TerminalView(4, stream := io.StringIO()), ProgressPanel(4)
    run = experiment("classes", metrics=METRICS).run(progress=lambda report: (view(report), panel(report)))
    header, *rows = (line for line in stream.getvalue().splitlines() if "batches" not in line)
    cells = dict(zip(header.split(), rows[-1].split(), strict=False))
    recall = f"{run.history['val_worst_recall'].iloc[-1]:.2%}"
    assert (cells["val_worst_recall"], cells[f"val_{ODD}"]) == (recall, "-12.5000")
    assert len(header) == len(rows[-1])
    assert f"val_acc val_worst_recall val_{ODD} sparsity" in helpers.text(panel._page)
    assert f"{recall} -12.5000" in helpers.text(panel._page)


@pytest.mark.slow
def test_plots_have_a_panel_for_each_metric():
    run = trained("classes", metrics=METRICS, pruning=PRUNING)
    for figure in (run.plot(), wb.plot_runs({"plain": trained("classes"), "scored": run})):
        panels = {axes.get_ylabel(): axes for axes in figure.axes}
        assert len(panels) == 6
        (line,) = panels["validation worst recall"].lines
        np.testing.assert_array_equal(line.get_ydata(), run.history["val_worst_recall"])
        assert figure._repr_png_()


@pytest.mark.slow
def test_a_studys_plots_take_a_metric():
    whole = experiment("values", metrics=["r2", "mae"], pruning=PRUNING)
    result = wb.frontier(whole, [0.5, 0.8], seeds=2, progress=False)
    (axes,) = result.plot(x="mae", y="val_r2").axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("validation MAE", "validation R²")
    pytest.importorskip("optuna")
    found = wb.search(whole, trials=6, seeds=1, metric="r2", progress=False)
    record = next(line for line in found.plot().axes[0].lines if line.get_label() == "highest so far")
    assert record.get_ydata()[-1] == found.table["val_r2"].max()


@pytest.mark.slow
def test_the_tuner_shows_and_sorts_by_metrics_and_its_code_rebuilds_the_loss(tmp_path):
    teacher = trained("classes").network
    whole = experiment(
        "classes", metrics=METRICS, pruning=PRUNING, loss=wb.Loss(class_weight={"c": 2}, teacher=teacher)
    )
    tuner = wb.Tuner(whole, directory=tmp_path)
    good, poor = helpers.train(tuner, final_sparsity=0.3), helpers.train(tuner, final_sparsity=0.95)
    tuner._panel.table.order.value = "worst_recall"
    assert helpers.labels_in_table(tuner)[1:] == [good.label, poor.label]
    assert helpers.text(helpers.row(tuner, good.label).cells).endswith(f"{ODD} -12.5")
    names = {"data": whole.data, "teacher": teacher, "metrics": METRICS}
    exec(tuner.code().replace("experiment.run()", "experiment.run(progress=False)"), names)
    assert outcome(names["run"]) == outcome(poor.run)
    assert len(wb.Tuner(whole, directory=tmp_path).runs) == 3


def test_a_regression_is_not_offered_the_accuracy():
    x = np.arange(40, dtype=np.float32)[:, None]
    experiment = wb.Experiment(nn.Sequential([nn.Dense(1)]), wb.Dataset(x, x / 7), steps=wb.Steps(1, batch_size=8))
    with pytest.raises(ValueError, match="must be one of 'val_loss'; for another score"):
        wb.Tuner(experiment, metric="mae")


@pytest.mark.parametrize(("high", "has_prefix"), [(9_000, False), (17_000, True)])
def test_ticks_of_five_digits_get_a_prefix_and_so_stay_clear_of_the_axis_name(high, has_prefix):
    chart = Chart("", "", "", "validation MAE")
    chart.set_range(chart.y_axis, np.array([0, high]))
    assert chart.y_axis.tick_format.endswith("s") == has_prefix  # D3's format for SI prefixes
    close_all(chart.widget)
