import numpy as np
import pytest

import workbench as wb
from workbench import nn

PNG = b"\x89PNG"


def experiment(schedule=None, regression=False):
    x = np.random.default_rng(0).normal(size=(200, 20))
    data = wb.Dataset(x, x[:, 0] if regression else x[:, 0] > 0)
    model = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(1 if regression else 2)])
    steps = wb.Steps(4, batch_size=16, batches_per_superbatch=10)
    return wb.Experiment(model, data, steps=steps, pruning=wb.Pruning(schedule) if schedule else None)


@pytest.fixture(scope="module")
def run():
    return experiment(wb.Cubic(5, 25, 0.95)).run(progress=False)


def panels(figure):
    return {(axes.get_xlabel(), axes.get_ylabel()): axes for axes in figure.axes}


def test_a_run_plots_its_own_history(run):
    figure = run.plot()
    history = run.history
    for labels, columns in {
        ("step", "loss"): ["step", "val_loss"],
        ("step", "validation accuracy"): ["step", "val_accuracy"],
        ("step", "sparsity"): ["step", "sparsity"],
        ("sparsity", "validation loss"): ["sparsity", "val_loss"],
    }.items():
        np.testing.assert_array_equal(panels(figure)[labels].lines[-1].get_xydata(), history[columns])
    (window,) = panels(figure)["step", "sparsity"].patches
    assert (window.get_x(), window.get_width()) == (5, 20)
    assert figure._repr_png_().startswith(PNG)


def test_every_validation_loss_is_in_view(run):
    low, high = panels(run.plot())["step", "loss"].get_ylim()
    assert run.history["val_loss"].between(low, high).all()


def test_regression_has_no_accuracy_panel():
    figure = experiment(regression=True).run(progress=False).plot()
    assert list(panels(figure)) == [("step", "loss"), ("step", "sparsity"), ("sparsity", "validation loss")]
    assert figure._repr_png_().startswith(PNG)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 3, 10])
def test_a_run_that_has_hardly_begun_plots(step):
    stopped = experiment(wb.OneShot(0, 0.95)).run(progress=False, until_step=step)
    assert stopped.plot()._repr_png_().startswith(PNG)


@pytest.mark.slow
def test_a_run_loaded_without_its_data_plots(run, tmp_path):
    run.save(tmp_path / "run")
    assert wb.load_run(tmp_path / "run").plot()._repr_png_() == run.plot()._repr_png_()


@pytest.mark.slow
def test_the_panels_by_step_share_their_range(run):
    figure = wb.plot_runs({"run": run})
    figure.draw_without_rendering()
    assert len({axes.get_xlim() for axes in figure.axes if axes.get_xlabel() == "step"}) == 1


@pytest.mark.slow
def test_labels_stay_text(run):
    figure = wb.plot_runs({"_first": run, r"$\nonsense$": run, 0.9: run})
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_first", r"\$\nonsense\$", "0.9"]
    assert figure._repr_png_().startswith(PNG)


def test_no_two_of_many_runs_look_alike(run):
    lines = panels(wb.plot_runs({str(index): run for index in range(20)}))["sparsity", "validation loss"].lines
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 20


def test_plot_runs_names_what_is_wrong(run):
    with pytest.raises(TypeError, match="mapping from labels to runs, not list"):
        wb.plot_runs([run])
    with pytest.raises(ValueError, match="at least one run"):
        wb.plot_runs({})
    with pytest.raises(TypeError, match=r"runs\['a'\] must be a Run, not Experiment"):
        wb.plot_runs({"a": run.experiment})
