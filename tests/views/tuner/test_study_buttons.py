"""The buttons "Repeat on 5 seeds" and "Find the best"."""

import re
import sys
import threading

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import PATIENCE_SECONDS, press, row, set_controls, small_experiment, text, train, until
from workbench._studies.search_space import Proposer
from workbench._views.tuner.jobs import studies
from workbench._views.tuner.model.settings import describe

T_975_OF_4 = 2.7764451  # Student's t with 4 degrees of freedom, from tables


@pytest.mark.slow
def test_repeat_draws_the_interval_of_five_seeds_and_keeps_it(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path)
    train(tuner)
    set_controls(tuner, final_sparsity=0.1)  # It is the chosen run that gets repeated.
    press(tuner, "repeat")
    losses = np.array([experiment.replace(seed=seed).run(progress=False).history["val_loss"] for seed in range(5)])
    mean, half = losses.mean(axis=0), T_975_OF_4 * losses.std(axis=0, ddof=1) / np.sqrt(5)
    for shown in (tuner, make_tuner(experiment, directory=tmp_path)):
        charts, trade_off = shown._panel.charts, shown._panel.trade_off
        np.testing.assert_allclose(trade_off.bands.y[1], [*(mean - half), *(mean + half)[::-1]], atol=1e-6)
        assert charts.loss.bands.fill_colors == trade_off.finals.colors
        assert "5 seeds" in text(row(shown, "run 1").cells)
        assert re.match("run 1, Repeat: It .* the dense baseline", text(shown._panel.status.remarks))
    assert list(tuner.runs) == ["dense", "run 1"]


def test_repeating_a_schedule_that_outlasts_the_run_warns_only_in_the_panel(make_tuner):
    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.Cubic(0, 500, 0.9))))
    press(tuner, "repeat")
    assert "5 seeds" in text(row(tuner, "run 1").cells)
    assert "500" in text(tuner._panel.warnings)


@pytest.mark.slow
def test_find_the_best_ends_with_the_winner_in_the_controls(make_tuner, monkeypatch, tmp_path):
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "SEARCH_TRIALS", 6)
    hopeless = small_experiment(pruning=wb.Pruning(wb.OneShot(99, 0.9), criterion="lamp"))
    tuner = make_tuner(hopeless, directory=tmp_path)
    press(tuner, "find_best")
    winner = wb.search(hopeless, trials=6, seeds=studies.SEARCH_SEEDS, progress=False).best.pruning
    assert tuner.experiment.pruning == winner != hopeless.pruning
    assert tuner.controls["end_step"].value == winner.schedule.end_step
    assert tuner.runs["run 1"].experiment.pruning == winner
    train(tuner, final_sparsity=0.5)
    for shown in (tuner, make_tuner(hopeless, directory=tmp_path)):
        assert re.match("run 1, Find the best: .* fresh seeds", text(shown._panel.status.remarks))


@pytest.mark.slow
def test_the_metric_decides_the_chart_the_comparison_and_the_studies(make_tuner, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "SEARCH_TRIALS", 6)
    experiment = small_experiment(pruning=wb.Pruning(wb.OneShot(99, 0.9)), metrics=["roc_auc", "worst_recall"])
    tuner = make_tuner(experiment, metric="worst_recall")
    press(tuner, "find_best")
    press(tuner, "repeat")
    found = wb.search(experiment, trials=6, seeds=studies.SEARCH_SEEDS, metric="worst_recall", progress=False)
    assert tuner.experiment.pruning == found.best.pruning
    dense, pruned = (run.history["val_worst_recall"].iloc[-1] for run in tuner.runs.values())
    assert tuner._panel.trade_off.finals.y.tolist() == [dense, pruned]
    assert tuner._panel.trade_off.y_axis.label == "validation worst recall"
    assert f"{100 * (pruned - dense):+.2f} pt" in text(row(tuner, "run 1").cells)
    assert text(tuner._panel.status.remarks).count("(validation worst recall ") == 2


@pytest.fixture
def held_search(make_tuner, monkeypatch):
    """A Tuner whose search has ended its first four trials, and an event that lets it go on."""
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "SEARCH_TRIALS", 6)
    reached, go_on, propose = threading.Event(), threading.Event(), Proposer.propose

    def held(proposer, number):
        if number == 4:
            reached.set()
            assert go_on.wait(PATIENCE_SECONDS)
        return propose(proposer, number)

    monkeypatch.setattr(Proposer, "propose", held)
    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.OneShot(99, 0.9))))
    tuner._panel.buttons["find_best"].click()
    assert reached.wait(PATIENCE_SECONDS)
    until(lambda: tuner._state.queue.current.task.running)
    yield tuner, go_on
    go_on.set()


@pytest.mark.slow
def test_a_stopped_search_offers_the_best_so_far(held_search):
    tuner, go_on = held_search
    best = wb.search(tuner.experiment, trials=4, seeds=studies.SEARCH_SEEDS, progress=False).best.pruning
    tuner._panel.buttons["stop"].click()
    go_on.set()
    tuner.wait()
    assert f"after 4 of 6 trials. Best so far: {describe(best)}" in text(tuner._panel.status.offer)
    assert tuner.runs == {}
    tuner._panel.status.accept.click()
    tuner.wait()
    assert tuner.chosen.experiment.pruning == tuner.experiment.pruning == best
    assert "not been confirmed" in text(tuner._panel.status.remarks)


@pytest.mark.slow
def test_controls_moved_during_a_search_are_kept_and_the_winner_is_offered(held_search):
    tuner, go_on = held_search
    set_controls(tuner, final_sparsity=0.3)
    go_on.set()
    tuner.wait()
    winner = tuner.runs["run 1"].experiment.pruning
    assert tuner.experiment.pruning == wb.Pruning(wb.OneShot(99, 0.3))
    assert f"The winner: {describe(winner)}" in text(tuner._panel.status.offer)
    tuner._panel.status.accept.click()
    tuner.wait()
    assert (tuner.experiment.pruning, tuner._state.offer, len(tuner.runs)) == (winner, None, 2)


@pytest.mark.parametrize(
    ("schedule", "advice"), [(wb.OneShot(5, 0), "Raise the final sparsity"), (wb.Cubic(0, 500, 0.9), "Move its end")]
)
def test_a_search_that_has_no_meaning_gets_a_plain_message(make_tuner, schedule, advice):
    tuner = make_tuner(small_experiment(pruning=wb.Pruning(schedule)))
    press(tuner, "find_best")
    assert advice in text(tuner._panel.status.notes)
    assert "Error" not in text(tuner._panel.status.notes)


@pytest.mark.slow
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
    until(lambda: tuner._state.queue.current.task.running)
    study = tuner._state.queue.current.task
    tuner._panel.buttons["stop"].click()
    assert (study.running, study.stopping) == (True, True)
    gate.open()
    tuner.wait()
    assert "stopped" in text(tuner._panel.status.notes)
    assert entry.repeats is None
    assert tuner.experiment.pruning == entry.pruning
    assert not tuner._panel.buttons["train"].disabled


def test_a_missing_optuna_is_explained_in_the_panel(tuner, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    press(tuner, "find_best")
    assert '"optuna>=' in text(tuner._panel.status.notes).partition("pip install")[2]
    assert train(tuner).run.status == "finished"


@pytest.mark.slow
def test_a_warning_that_all_trials_share_is_given_once(make_tuner, monkeypatch):
    monkeypatch.setattr(studies, "SEARCH_TRIALS", 3)
    tuner = make_tuner(small_experiment())
    train(tuner, final_sparsity=0.995)
    press(tuner, "find_best")
    lines = tuner._state.runs.chosen.verdicts["Find the best"].splitlines()
    whose, warnings = zip(*(line.split(": ", 1) for line in lines if "held at its floor" in line), strict=True)
    assert len(set(warnings)) == len(warnings)
    assert any(names.count("trial") == 3 for names in whose)
