"""The buttons "Repeat on 5 seeds" and "Find the best"."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import row, set_controls, small_experiment, text, train, until
from workbench._views.tuner import jobs

T_975_OF_4 = 2.7764451  # Student's t with 4 degrees of freedom, from tables


def press(tuner, name):
    tuner._panel.buttons[name].click()
    tuner.wait()


def test_repeat_draws_the_interval_of_five_seeds_and_keeps_it(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path)
    train(tuner)
    set_controls(tuner, final_sparsity=0.1)  # It is the chosen run that gets repeated.
    press(tuner, "repeat")
    losses = np.array([experiment.replace(seed=seed).run(progress=False).history["val_loss"] for seed in range(5)])
    mean, half = losses.mean(axis=0), T_975_OF_4 * losses.std(axis=0, ddof=1) / np.sqrt(5)
    for shown in (tuner, make_tuner(experiment, directory=tmp_path)):
        charts = shown._panel.charts
        np.testing.assert_allclose(charts.frontier.bands.y[1], [*(mean - half), *(mean + half)[::-1]], atol=1e-6)
        assert charts.loss.bands.fill_colors == charts.finals.colors
        assert "5 seeds" in text(row(shown, "run 1").cells)
    assert "run 1" in text(tuner._panel.status.notes)
    assert list(tuner.runs) == ["dense", "run 1"]


def test_repeating_a_schedule_that_outlasts_the_run_warns_only_in_the_panel(make_tuner):
    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.Cubic(0, 500, 0.9))))
    press(tuner, "repeat")
    assert "5 seeds" in text(row(tuner, "run 1").cells)
    assert "500" in text(tuner._panel.warnings)


def test_find_the_best_ends_with_the_winner_in_the_controls(make_tuner, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(jobs, "SEARCH_TRIALS", 6)
    hopeless = small_experiment(pruning=wb.Pruning(wb.OneShot(99, 0.9), criterion="lamp"))
    tuner = make_tuner(hopeless)
    press(tuner, "find_best")
    winner = wb.search(hopeless, trials=6, seeds=jobs.SEARCH_SEEDS, progress=False).best.pruning
    assert tuner.experiment.pruning == winner != hopeless.pruning
    assert tuner.controls["end_step"].value == winner.schedule.end_step
    assert tuner.runs["run 1"].experiment.pruning == winner
    assert "fresh seeds" in text(tuner._panel.status.notes)


@pytest.mark.parametrize("button", ["repeat", "find_best"])
def test_a_study_runs_in_the_background_and_can_be_stopped(make_tuner, gate, button):
    pytest.importorskip("optuna")
    tuner = make_tuner(gate.experiment())
    gate.open()
    entry = train(tuner)
    gate.close()
    tuner._panel.buttons[button].click()
    gate.wait_until_reached()
    until(lambda: " runs" in text(tuner._panel.status.headline))
    assert tuner._panel.buttons["train"].disabled
    study = tuner._state.queue.current.followed
    tuner._panel.buttons["stop"].click()
    assert (study.running, study.stopping) == (True, True)
    gate.open()
    tuner.wait()
    assert "stopped" in text(tuner._panel.status.headline)
    assert entry.repeats is None
    assert tuner.experiment.pruning == entry.pruning
    assert not tuner._panel.buttons["train"].disabled


def test_a_missing_optuna_is_explained_in_the_panel(tuner, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    press(tuner, "find_best")
    assert '"optuna>=' in text(tuner._panel.status.notes).partition("pip install")[2]
    assert train(tuner).run.status == "finished"
