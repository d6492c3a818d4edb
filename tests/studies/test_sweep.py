import _thread
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.studies import small
from workbench import nn, optim
from workbench._engines.native.session import NativeSession
from workbench._kernels.runtime.threads import thread_count, thread_limit
from workbench._runs.experiment import record_of


@pytest.fixture(scope="module")
def swept():
    return wb.sweep(small.experiment(), small.variants(), progress=False)


@pytest.mark.slow
def test_each_run_has_the_bits_of_a_run_from_scratch(swept, tmp_path):
    table = swept.table.set_index(["label", "seed"])
    assert list(swept.runs) == list(table.index) == [(label, seed) for label in small.variants() for seed in range(3)]
    released = ["status", "sparsity", "val_loss", "val_accuracy", "multiplies", "file_bytes", "seconds"]
    assert list(table) == [*released, "flash_bytes", "ram_bytes", "cycles", "instructions"]
    for (label, seed), run in swept.runs.items():
        alone = small.experiment(pruning=small.variants()[label], seed=seed).run(progress=False)
        row, last, weights = table.loc[label, seed], alone.history.iloc[-1], alone.network.params
        for name in ("dense_1", "dense_2"):
            np.testing.assert_array_equal(run.network.params[name][wb.Buffer.WEIGHTS], weights[name][wb.Buffer.WEIGHTS])
        assert row["status"] == run.status == "finished"
        assert row["sparsity":"val_accuracy"].tolist() == last[["sparsity", "val_loss", "val_accuracy"]].tolist()
        assert row["multiplies"] == {"dense": 360, "one shot": 18}.get(label, 72)
        alone.network.save(tmp_path / "network")
        assert row["file_bytes"] == (tmp_path / "network").stat().st_size


def test_common_steps_are_trained_once(monkeypatch):
    trained, train = [], NativeSession.train

    def counting(self, first_step, batches, *rest):
        trained.append(len(batches))
        return train(self, first_step, batches, *rest)

    monkeypatch.setattr(NativeSession, "train", counting)
    variants = {"a": small.cubic(0.5, start=12), "b": small.cubic(0.9, start=12), "dense": None}
    with thread_limit(1):
        result = wb.sweep(small.experiment(), variants, seeds=2, progress=False)
    assert sum(trained) == 2 * (40 + 28 + 28)
    assert not any(record_of(run).snapshots for run in result.runs.values())


def test_summary_pairs_by_seed(swept):
    table = swept.table.pivot(index="seed", columns="label", values="val_accuracy")
    summary = swept.summary(metric="val_accuracy", baseline="cubic")
    assert list(summary.index) == list(small.variants())
    assert list(summary) == [
        *("runs", "mean", "low", "high"),
        *("difference", "difference_low", "difference_high", "distinguishable"),
    ]
    expected = stats.ttest_rel(table["one shot"], table["cubic"]).confidence_interval()
    assert summary.loc["one shot", "difference_low":"difference_high"].tolist() == pytest.approx(expected)
    assert swept.summary().loc["dense", "difference"] == 0


def test_printing_says_which_variants_differ():
    variants = {"one": small.cubic(), "same": small.cubic(), "ruin": wb.Pruning(wb.OneShot(40, 0.95))}
    text = repr(wb.sweep(small.experiment(), variants, progress=False))
    assert "Sweep, finished: 9 of 9 runs" in text
    assert "'same' has the same validation loss as 'one' on all 3 seeds." in text
    assert "'ruin' is worse than 'one'" in text


def test_a_count_of_seeds_starts_at_the_experiments_own():
    assert list(wb.sweep(small.experiment(seed=7), {1: None}, seeds=2, progress=False).runs) == [(1, 7), (1, 8)]
    assert list(wb.sweep(small.experiment(), {0.5: None}, seeds=np.array([9, 4]), progress=False).runs) == [
        (0.5, 9),
        (0.5, 4),
    ]


def test_whole_experiments_run_on_the_sweeps_seeds():
    base = small.experiment()
    variants = {
        "base": base,
        "wide": base.replace(model=nn.Sequential([nn.Dense(40), nn.ReLU(), nn.Dense(3)]), seed=99),
        "other data": base.replace(data=small.data(seed=1)),
        "trained": base.replace(model=base.replace(pruning=None).run(progress=False).network),
    }
    result = wb.sweep(base, variants, seeds=[5], progress=False)
    alone = [variant.replace(seed=5).run(progress=False).history["val_loss"].iloc[-1] for variant in variants.values()]
    assert result.table["val_loss"].tolist() == alone
    assert len(set(alone)) == 4


def test_a_run_that_diverges_is_a_failed_row():
    base = small.experiment()
    result = wb.sweep(base, {"calm": None, "wild": base.replace(optimizer=optim.SGD(1e30))}, seeds=2, progress=False)
    assert result.table["status"].tolist() == ["finished", "finished", "failed", "failed"]
    assert result.table["val_loss"].isna().tolist() == [False, False, True, True]
    assert result.runs["wild", 0].status == "failed"
    assert result.summary()["runs"].tolist() == [2, 0]
    assert result.sparsest(within=0.9) == "calm"
    assert "The run of 'wild' on seed 1 failed: training diverged" in repr(result)


def test_a_criterion_that_raises_is_a_failed_row_and_a_warning():
    variants = {"broken": small.cubic(criterion=lambda layer: 1 / 0), "fine": small.cubic()}
    with pytest.warns(UserWarning, match=r"'broken' on seed 0 failed: .*dense_1.*division by zero") as caught:
        result = wb.sweep(small.experiment(), variants, seeds=1, progress=False)
    assert result.table["status"].tolist() == ["failed", "finished"]
    assert caught[0].filename == __file__


def test_a_users_criterion_is_never_called_from_two_threads():
    threads = set()

    def criterion(layer):
        threads.add(threading.get_ident())
        return abs(layer.weights)

    wb.sweep(small.experiment(), {"mine": small.cubic(criterion=criterion)}, seeds=6, progress=False)
    assert len(threads) == 1


def test_a_schedule_that_outlasts_the_run_warns_once_with_its_label():
    with pytest.warns(UserWarning, match="^For 'long': ") as caught:
        wb.sweep(small.experiment(), {"long": wb.Pruning(wb.Cubic(0, 100, 0.9))}, progress=False)
    assert len(caught) == 1


def test_a_view_with_a_warn_method_takes_the_warnings():
    def view(report):
        pass

    said = []
    view.warn = said.append
    wb.sweep(small.experiment(), {"long": wb.Pruning(wb.Cubic(0, 100, 0.9))}, progress=view)
    assert [message[:12] for message in said] == ["For 'long': "]


def test_a_layer_held_at_its_floor_warns_with_its_label():
    with pytest.warns(UserWarning, match="^For 'bare': .*held at its floor"):
        wb.sweep(small.experiment(), {"bare": small.cubic(0.99)}, progress=False)


def test_a_progress_function_hears_of_every_run():
    reports, threads = [], thread_count()
    result = wb.sweep(small.experiment(), small.variants(), seeds=2, progress=reports.append)
    assert [(report.runs_done, report.runs) for report in reports] == [(done, 8) for done in range(1, 9)]
    assert {(report.label, report.seed) for report in reports} == set(result.runs)
    assert reports[0].seconds_left > 0
    assert reports[-1].seconds_left == 0
    assert thread_count() == threads


def test_interrupt_keeps_what_is_finished():
    with pytest.raises(KeyboardInterrupt), thread_limit(1):
        wb.sweep(
            small.experiment(), {"short": None, "endless": small.endless()}, progress=lambda _: _thread.interrupt_main()
        )
    result = wb.interrupted()
    assert "wb.interrupted() gives this study" in repr(result)
    assert list(result.runs) == [("short", 0)]
    assert repr(result).startswith("Sweep, stopped: 1 of 6 runs")


def test_a_background_sweep_can_be_read_and_stopped():
    one_ended = threading.Event()
    variants = {"short": None, "endless": small.endless()}
    result = wb.sweep(small.experiment(), variants, seeds=1, progress=lambda _: one_ended.set(), background=True)
    assert one_ended.wait(120)
    assert result.summary()["runs"].tolist() == [1, 0]
    assert result._study.status == "running"
    result.stop()
    assert result.wait() is result
    assert result.table["label"].tolist() == ["short"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("workbench-study_")]


@pytest.mark.slow
def test_interrupting_wait_stops_the_sweep():
    result = wb.sweep(small.endless(), {"endless": None}, progress=False, background=True)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        result.wait()
    assert wb.interrupted() is result.wait()
    assert result._study.status == "stopped"
    assert result.table.empty
    assert result.summary()["runs"].tolist() == [0]


@pytest.mark.slow
def test_a_background_sweep_does_not_keep_the_process_alive():
    script = (
        "import time, workbench as wb; from tests.studies import small; "
        "result = wb.sweep(small.endless(), {'dense': None}, progress=False, background=True)\n"
        "while not (result._study._dispatcher and result._study._dispatcher.partly_done()): time.sleep(0.02)"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, timeout=240
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_wait_raises_what_the_background_raised():
    result = wb.sweep(small.experiment(), {"dense": None}, progress=lambda _: 1 / 0, background=True)
    with pytest.raises(ZeroDivisionError):
        result.wait()
    assert result.runs


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"experiment": None}, TypeError, "experiment must be a wb.Experiment"),
        ({"variants": [None]}, TypeError, "variants must be a dict"),
        ({"variants": {}}, ValueError, "at least one label"),
        ({"variants": {"a": wb.OneShot(1, 0.5)}}, TypeError, r"variants\['a'\].*wb.Pruning"),
        ({"variants": {(1, 2): None}}, TypeError, "string or a number"),
        ({"variants": {"a": None, "b": small.cubic(exclude=["nope"])}}, ValueError, r"variants\['b'\].*nope"),
        ({"seeds": 0}, ValueError, r"seeds \(0\) must be at least 1"),
        ({"seeds": 2.5}, TypeError, "must be an integer"),
        ({"seeds": []}, ValueError, "at least one seed"),
        ({"seeds": [1, 1]}, ValueError, "must all differ"),
        ({"seeds": [-1]}, ValueError, "at least 0"),
        ({"executor": 4}, TypeError, "concurrent.futures executor or a dask.distributed Client"),
        ({"directory": __file__}, ValueError, "must be a folder"),
        ({"directory": 3}, TypeError, "must be a path"),
        ({"progress": "yes"}, TypeError, "True, False or a function"),
        ({"background": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        wb.sweep(**{"experiment": small.experiment(), "variants": {"dense": None}} | arguments)


def test_bad_questions(swept):
    with pytest.raises(ValueError, match=r"metric \('acc'\) must be one of .*'val_accuracy'"):
        swept.summary(metric="acc")
    with pytest.raises(ValueError, match=r"baseline \('x'\) must be one of 'dense', 'cubic'"):
        swept.summary(baseline="x")
    with pytest.raises(ValueError, match=r"write 0\.01"):
        swept.sparsest(within=1)
    with pytest.raises(ValueError, match=r"x \('steps'\) must be one of 'label'"):
        swept.plot(x="steps")
