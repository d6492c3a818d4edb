"""The controls and the handles, and the experiment that they stand for."""

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import drag, set_controls, small_experiment, text, train
from workbench import nn
from workbench._views.tuner.model.settings import SPARSITY_STOPS


def shown(tuner):
    return {name for name, control in tuner.controls.items() if control.layout.display != "none"}


def own_criterion(layer):
    return layer.weights**2


PRUNINGS = [
    wb.Pruning(wb.Cubic(3, 97, 0.93751, initial_sparsity=0.123, frequency=77)),
    wb.Pruning(wb.Linear(0, 5000, 1.0), criterion="wanda", allocation="erk"),
    wb.Pruning(wb.Polynomial(10, 20, 0.5, power=11.25), pattern=wb.Block(3, 5)),
    wb.Pruning(wb.OneShot(100, 0.5), pattern=wb.NM(3, 8), allocation="uniform"),
    wb.Pruning(wb.Iterative(10, 90, 0.7, rounds=33), allocation={"dense_2": 4}, min_density=0.02),
    wb.Pruning(wb.Piecewise({10: 0.2, 40: 0.6}), criterion=own_criterion, exclude=["dense_2"]),
]


@pytest.mark.parametrize("pruning", PRUNINGS, ids=lambda pruning: type(pruning.schedule).__name__)
def test_settings_beyond_the_controls_survive_other_moves(make_tuner, pruning):
    tuner = make_tuner(small_experiment(pruning=pruning))
    assert tuner.experiment.pruning == pruning
    before = {name: tuner.controls[name].value for name in ("schedule", "criterion", "allocation", "pattern")}
    set_controls(tuner, criterion="lamp")
    assert tuner.experiment.pruning == pruning.replace(criterion="lamp")
    set_controls(tuner, schedule="one-shot", allocation="global", pattern="channel")
    assert tuner.experiment.pruning.exclude == pruning.exclude
    set_controls(tuner, **before)
    assert tuner.experiment.pruning == pruning


def test_an_experiment_without_pruning_starts_from_a_cubic_schedule(make_tuner):
    assert make_tuner(small_experiment(pruning=None)).experiment.pruning == wb.Pruning(wb.Cubic(10, 60, 0.9))


@pytest.mark.parametrize(
    ("kind", "parameters", "schedule"),
    [
        ("linear", {"end_step", "frequency", "initial_sparsity"}, wb.Linear(30, 70, 0.8, frequency=5)),
        ("polynomial", {"end_step", "frequency", "initial_sparsity", "power"}, wb.Polynomial(30, 70, 0.8, frequency=5)),
        ("one-shot", set(), wb.OneShot(30, 0.8)),
        ("iterative", {"end_step", "rounds"}, wb.Iterative(30, 70, 0.8, rounds=5)),
    ],
)
def test_only_the_controls_that_apply_are_shown(tuner, kind, parameters, schedule):
    set_controls(tuner, schedule=kind)
    always = {
        "schedule",
        "start_step",
        "final_sparsity",
        "criterion",
        "allocation",
        "pattern",
        "regrow",
        "train_on_change",
    }
    assert shown(tuner) == always | parameters
    assert tuner.experiment.pruning.schedule == schedule
    assert tuner._panel.handles.by_name["end_step"].visible == ("end_step" in parameters)


def test_allocation_is_set_aside_while_the_pattern_is_n_of_m(tuner):
    set_controls(tuner, allocation="erk", pattern=wb.NM(2, 4))
    assert "allocation" not in shown(tuner)
    assert tuner.experiment.pruning.pattern == wb.NM(2, 4)
    set_controls(tuner, pattern="unstructured")
    assert tuner.experiment.pruning.allocation == "erk"


def test_the_sparsity_slider_moves_by_tenths_of_a_percent_above_ninety(tuner):
    reached = []
    for position in range(len(SPARSITY_STOPS)):
        tuner._panel.controls._stops.value = position
        reached.append(tuner.controls["final_sparsity"].value)
    assert reached[-100:] == [round(0.9 + tenth / 1000, 3) for tenth in range(100)]
    assert tuner.experiment.pruning.schedule.final_sparsity == 0.999


@pytest.mark.parametrize("name", ["final_sparsity", "initial_sparsity", "regrow_share"])
def test_the_browser_has_percent_and_code_has_fractions(tuner, name):
    set_controls(tuner, regrow="random")
    control = tuner.controls[name]
    control.set_state({"value": 57})
    assert control.value == getattr(tuner._state.settings, name) == 0.57
    control.value = 0.07
    assert control.get_state()["value"] == 7
    assert control.get_state()["max"] == 100 * control.max


def test_rare_settings_are_folded_away_until_one_is_used(make_tuner, tuner):
    assert tuner._panel.controls.fold.content.layout.display == "none"
    other = make_tuner(small_experiment(pruning=wb.Pruning(wb.OneShot(5, 0.5), criterion="lamp")))
    assert other._panel.controls.fold.content.layout.display is None


def test_one_end_of_the_window_pushes_the_other(tuner):
    set_controls(tuner, start_step=85)
    assert tuner.controls["end_step"].value == tuner.experiment.pruning.schedule.end_step == 86
    set_controls(tuner, end_step=10)
    assert tuner.controls["start_step"].value == tuner.experiment.pruning.schedule.start_step == 9


@pytest.mark.slow
def test_no_position_of_the_controls_raises_or_is_refused(tuner):
    rng = np.random.default_rng(0)
    names = sorted(set(tuner.controls) - {"train_on_change"})
    for move in range(400):
        control = tuner.controls[rng.choice(names)]
        if hasattr(control, "options"):
            control.index = int(rng.integers(len(control.options)))
        else:
            value = rng.choice([control.min, control.max, rng.uniform(control.min, control.max)])
            control.value = type(control.value)(value)
        assert tuner._state.settings_error is None
        if move % 20 == 0:
            assert train(tuner).run.status == "finished"


def test_a_combination_without_meaning_is_explained_and_not_trained(make_tuner):
    tuner = make_tuner(small_experiment(model=nn.Sequential([nn.Dense(3)])))
    before = tuner.experiment
    set_controls(tuner, pattern="channel")
    assert "channel" in text(tuner._panel.warnings)
    assert tuner.experiment is before
    assert tuner._panel.buttons["train"].disabled
    with pytest.raises(ValueError, match="channel"):
        tuner.train()
    set_controls(tuner, pattern="unstructured")
    assert train(tuner).run.status == "finished"


def test_the_planned_curve_and_the_warnings_follow_each_move(tuner):
    set_controls(tuner, schedule="one-shot", start_step=40, final_sparsity=0.75)
    planned = tuner._panel.charts.planned
    assert (planned.x.tolist(), planned.y.tolist()) == ([0, 40, 40, 100], [0, 0, 0.75, 0.75])
    assert text(tuner._panel.warnings) == ""
    set_controls(tuner, schedule="cubic", end_step=100)
    (warning,) = tuner.experiment.preview().warnings
    assert text(tuner._panel.warnings) == warning
    assert set(tuner._panel.charts.loss.window.x) == {40, 100}
    assert tuner.runs == {}


def test_the_plan_of_a_sparse_network_starts_at_its_sparsity(make_tuner, experiment):
    network = experiment.model.build((12,))
    network.params["dense_1"][wb.Buffer.MASK][:5] = False
    assert make_tuner(experiment.replace(model=network))._panel.charts.planned.y[0] == 60 / 240


def test_handles_move_the_controls_and_stay_on_the_chart(tuner):
    drag(tuner, "start_step", x=12.4)
    drag(tuner, "end_step", x=1e4)
    drag(tuner, "final_sparsity", y=0.9533)
    assert tuner.experiment.pruning.schedule == wb.Cubic(12, 100, 0.953, frequency=5)
    assert [tuner.controls[name].value for name in ("start_step", "end_step", "final_sparsity")] == [12, 100, 0.953]
    handle = tuner._panel.handles.by_name["end_step"]
    handle.x = [250.0]  # The browser moves the point itself, and then says where it was dropped.
    drag(tuner, "end_step", x=250)
    assert (handle.x.tolist(), handle.y.tolist()) == ([100], [0.953])


def test_bad_arguments_name_the_cause(experiment, tmp_path):
    with pytest.raises(TypeError, match="must be an Experiment"):
        wb.Tuner(experiment.model)
    with pytest.raises(TypeError, match=r"directory \(3\)"):
        wb.Tuner(experiment, directory=3)
    with pytest.raises(TypeError, match=r"budget \(8000\) must be a Budget"):
        wb.Tuner(experiment, budget=8000)
    with pytest.raises(ValueError, match=r"metric \('f1_macro'\) must be one of .* name it in the experiment's"):
        wb.Tuner(experiment, metric="f1_macro")
    experiment.run(progress=False, until_step=0).save(tmp_path / "run")
    with pytest.raises(ValueError, match="must be a folder"):
        wb.Tuner(experiment, directory=tmp_path / "run")
    with pytest.raises(ValueError, match="without its data"):
        wb.Tuner(wb.load_run(tmp_path / "run").experiment)
