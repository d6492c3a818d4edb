import sys
import threading

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import workbench as wb
from tests.studies import small
from workbench import optim
from workbench._studies.search_space import Proposer

pytest.importorskip("optuna")

POOR = wb.Pruning(wb.Linear(30, 40, 0.9), allocation="uniform")


@pytest.fixture(scope="module")
def found():
    return wb.search(small.experiment(pruning=POOR, seed=4), trials=14, seeds=3, progress=False)


@pytest.mark.slow
def test_the_first_trial_is_the_users_schedule(found):
    table = found.table
    assert table["trial"].tolist() == list(range(14))
    assert table.loc[0, "start_step":"frequency"].tolist() == [30, 40, 1, 1]
    alone = [small.experiment(pruning=POOR, seed=seed).run(progress=False) for seed in (4, 5, 6)]
    assert table.loc[0, "val_loss"] == pytest.approx(np.mean([run.history["val_loss"].iloc[-1] for run in alone]))


@pytest.mark.slow
def test_trials_differ_only_in_window_power_and_frequency(found):
    table, best = found.table, found.best
    assert table["sparsity"].nunique() == 1
    assert (table[["start_step", "end_step", "power"]].nunique() > 4).all()
    assert table["frequency"].nunique() > 1
    shape = table.sort_values("val_loss")[["start_step", "end_step", "power", "frequency"]].to_dict("records")[0]
    assert best.pruning == POOR.replace(schedule=wb.Polynomial(final_sparsity=0.9, **shape))
    assert (best.seed, best.total_steps) == (4, 40)


def test_the_gain_is_measured_on_fresh_seeds(found):
    runs = found.confirmation.runs
    assert list(runs) == [(label, seed) for label in ("original", "best") for seed in (7, 8, 9)]
    assert runs["original", 7].experiment.pruning == POOR
    assert runs["best", 7].experiment.pruning == found.best.pruning
    gain = found.confirmation.summary().loc["best", "difference"]
    assert gain < 0
    assert "On fresh seeds, it " in repr(found)
    assert f"validation loss {gain:+#.3g}," in repr(found)


@pytest.mark.slow
def test_the_test_split_has_no_say():
    tables = [
        wb.search(small.experiment(data=small.data(test=test)), trials=10, seeds=1, progress=False).table
        for test in (small.data(seed=1).train, small.data(seed=2).train)
    ]
    assert_frame_equal(*map(small.without_times, tables))


def test_the_sampler_learns_where_the_loss_is_low():
    proposer, starts = Proposer(wb.Cubic(600, 900, 0.9), 1000, seed=0), []
    for number in range(40):
        starts.append(proposer.propose(number).start_step)
        proposer.tell(number, abs(starts[-1] - 100))
    assert np.median(np.abs(np.array(starts[20:]) - 100)) < 80  # blind guesses are 250 off


@pytest.mark.parametrize("total_steps", [2, 3, 21, 10**6])
def test_every_proposal_ends_inside_the_run(total_steps):
    proposer = Proposer(wb.Cubic(0, 1, 0.9, initial_sparsity=0.2), total_steps, seed=2**40)
    for number in range(30):
        schedule = proposer.propose(number)
        assert 0 <= schedule.start_step < schedule.end_step < total_steps
        assert (schedule.initial_sparsity, schedule.final_sparsity) == (0.2, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [wb.OneShot(5, 0.8), wb.Iterative(5, 20, 0.8, rounds=3), wb.Piecewise({5: 0.8})])
def test_any_kind_of_schedule_can_be_the_first_trial(schedule, capfd):
    experiment = small.experiment(pruning=wb.Pruning(schedule))
    found = wb.search(experiment, trials=1, seeds=1, progress=False)
    assert found.best is experiment
    assert found.table[["power", "frequency"]].isna().all(axis=None)
    assert not found.confirmation.summary()["distinguishable"].any()
    assert "No trial did better" in repr(found)
    assert capfd.readouterr() == ("", "")


def test_a_search_in_which_everything_diverges_keeps_the_original():
    experiment = small.experiment(optimizer=optim.SGD(1e30))
    found = wb.search(experiment, trials=13, seeds=1, progress=False)
    assert found.table["status"].tolist() == ["failed"] * 13
    assert found.best is experiment


@pytest.mark.slow
def test_a_stopped_search_goes_on_from_its_directory(tmp_path):
    options = {"trials": 14, "seeds": 1, "directory": tmp_path}
    paused, stopped = threading.Event(), threading.Event()

    def pause(report):
        if report.runs_done == 10:
            paused.set()
            stopped.wait(120)

    first = wb.search(small.experiment(), progress=pause, background=True, **options)
    assert paused.wait(120)
    first.stop()
    stopped.set()
    assert 10 <= len(first.wait().table) <= 12
    assert first.confirmation is None
    assert first.best.pruning.schedule.final_sparsity == 0.8

    second = wb.search(small.experiment(), progress=False, **options)
    straight = wb.search(small.experiment(), trials=14, seeds=1, progress=False)
    assert_frame_equal(small.without_times(second.table), small.without_times(straight.table))
    assert set(first.table["seconds"]) < set(second.table["seconds"])


@pytest.mark.parametrize(
    ("pruning", "trials", "words"),
    [
        (None, 3, "must prune"),
        (wb.Pruning(wb.Cubic(0, 41, 0.9)), 3, r"end_step \(41\) must be at most total_steps \(40\)"),
        (small.cubic(), 0, r"trials \(0\) must be at least 1"),
    ],
)
def test_bad_arguments(pruning, trials, words):
    with pytest.raises(ValueError, match=words):
        wb.search(small.experiment(pruning=pruning), trials=trials)


def test_without_optuna_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match=r'pip install .*"optuna>='):
        wb.search(small.experiment(), trials=3)
