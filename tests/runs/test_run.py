import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import nn, optim
from workbench._engines.native.session import NativeEngine, NativeSession
from workbench._runs.experiment import record_of
from workbench._training import pieces
from workbench._training import reports as meter

W, MASK = wb.Buffer.WEIGHTS, wb.Buffer.MASK
WEIGHTS = 16 * 24 + 24 * 3


@pytest.fixture(scope="module")
def run():
    return cases.experiment().run(progress=False)


def test_it_learns_and_reaches_the_exact_count(run):
    assert (run.status, run.step, run.reused_steps) == ("finished", 48, 0)
    assert run.history["val_accuracy"].iloc[-1] > 0.6
    assert run.network.summary()["alive"].sum() == sum(record_of(run).alive.values()) == WEIGHTS - round(0.8 * WEIGHTS)
    assert list(run.network.classes) == ["high", "low", "mid"]


def test_history(run):
    history = run.history
    columns = "superbatch step loss val_loss val_accuracy sparsity target_sparsity lr seconds samples_per_second"
    assert list(history) == columns.split()
    assert history[["superbatch", "step"]].to_numpy().tolist() == [[1, 12], [2, 24], [3, 36], [4, 48]]
    assert history["target_sparsity"].tolist() == pytest.approx([0, 0.8 * (1 - 0.6**3), 0.8, 0.8])
    assert history["sparsity"].tolist() == pytest.approx(history["target_sparsity"].tolist(), abs=0.5 / WEIGHTS)
    assert history["lr"].tolist() == pytest.approx(0.01 * (1 + np.cos(np.pi * np.array([8, 20, 32, 44]) / 45)))
    assert history["loss"].tolist() == pytest.approx(run.trace["loss"].to_numpy().reshape(4, 12).mean(axis=1))
    assert (history["seconds"] * history["samples_per_second"]).tolist() == pytest.approx([12 * 70] * 4)


def test_the_trace_shows_each_cut_on_its_own_step(run):
    changes = run.trace[run.trace["sparsity"].diff() > 0]
    cuts = run.experiment.preview().cuts.iloc[1:]
    assert changes[["step", "sparsity"]].to_numpy().tolist() == cuts[["step", "sparsity"]].to_numpy().tolist()


def test_a_long_trace_averages_equal_stretches():
    steps = wb.Steps(1, batch_size=8, batches_per_superbatch=300)
    short = cases.experiment(steps=steps, optimizer=optim.SGD(0.1))
    long = short.replace(steps=dataclasses.replace(steps, batches_per_superbatch=1001)).run(progress=False).trace
    assert long["step"].tolist() == [*range(2, 1001, 3), 1000]
    each_step = short.run(progress=False).trace["loss"].to_numpy()
    assert long["loss"][:100].tolist() == pytest.approx(each_step.reshape(100, 3).mean(axis=1))


def test_layer_history_has_every_layer_and_sparsity_only_those_not_excluded():
    run = cases.experiment(pruning=wb.Pruning(wb.OneShot(20, 0.75), exclude=["dense_2"])).run(progress=False)
    assert list(run.layer_history) == ["superbatch", "layer", "sparsity"]
    assert run.layer_history.to_numpy().tolist()[:4] == [
        [1, "dense_1", 0],
        [1, "dense_2", 0],
        [2, "dense_1", 0.75],
        [2, "dense_2", 0],
    ]
    assert run.history["sparsity"].tolist() == [0, 0.75, 0.75, 0.75]


def test_an_untrained_run_has_empty_tables_with_their_columns(run):
    empty = cases.experiment().run(progress=False, until_step=0)
    for table in ("history", "trace", "layer_history"):
        assert getattr(empty, table).empty
        assert list(getattr(empty, table)) == list(getattr(run, table))


@pytest.mark.parametrize("criterion", ["magnitude", "taylor"])
def test_a_cut_comes_after_the_validation_and_the_pause_at_its_step(criterion):
    run = cases.experiment(pruning=wb.Pruning(wb.OneShot(24, 0.5), criterion=criterion)).run(
        progress=False, until_step=24
    )
    assert (run.status, run.network.sparsity, run.history["sparsity"].tolist()) == ("stopped", 0, [0, 0])
    assert run.resume(progress=False, until_step=25).network.sparsity == 0.5


@pytest.mark.parametrize("criterion", ["magnitude", "taylor"])
def test_a_cut_at_the_end_comes_before_the_last_validation(criterion):
    run = cases.experiment(pruning=wb.Pruning(wb.OneShot(48, 0.5), criterion=criterion)).run(progress=False)
    assert run.history["sparsity"].tolist() == run.history["target_sparsity"].tolist() == [0, 0, 0, 0.5]
    assert run.evaluate(*run.experiment.data.validation)["loss"] == run.history["val_loss"].iloc[-1]


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1, momentum=0.9), optim.AdamW(0.02)], ids=repr)
def test_momentum_never_revives_a_pruned_weight(optimizer):
    run = cases.experiment(optimizer=optimizer).run(progress=False, until_step=19)
    for step in range(20, 30):
        store = run.resume(progress=False, until_step=step).network.params["dense_1"]
        assert not store[MASK].all()
        assert not store[W][~store[MASK]].any()


def test_a_schedule_that_outlasts_the_run_warns_before_training():
    reports = []
    experiment = cases.experiment(pruning=wb.Pruning(wb.Linear(0, 96, 0.5)))
    with pytest.raises(UserWarning, match=r"25\.00%"):  # pytest makes the warning an error
        experiment.run(progress=reports.append)
    assert not reports
    with pytest.warns(UserWarning, match="before the schedule") as caught:
        assert experiment.run(progress=False).network.sparsity == 0.25
    assert [warning.filename for warning in caught] == [__file__]


def test_a_layer_held_at_its_floor_is_named():
    network = cases.plain_model().build((8, 2))
    network.params["dense_2"][W][...] *= 1e-6
    with pytest.warns(UserWarning, match="'dense_2' is held at its floor") as caught:
        run = cases.experiment(network, pruning=wb.Pruning(wb.OneShot(0, 0.5))).run(progress=False)
    assert [warning.filename for warning in caught] == [__file__] * 2  # The other is of the poor result.
    assert record_of(run).alive["dense_2"] == 1


def test_the_network_is_a_copy():
    run = cases.experiment().run(progress=False, until_step=20)
    network, before = run.network, cases.bits(run.network)
    run.network.params["dense_1"][W][...] = 0
    assert cases.result(run.resume(progress=False)) == cases.result(run.experiment.run(progress=False))
    assert cases.bits(network) == before


@pytest.mark.parametrize("work_per_piece", [1, 1e12])
def test_evaluate_agrees_with_numpy(run, monkeypatch, work_per_piece):
    monkeypatch.setattr(pieces, "_WORK_PER_PIECE", work_per_piece)
    x, y = run.experiment.data.train
    logits, truth = run.network.predict(x).astype(np.float64), np.searchsorted(run.network.classes, y)
    loss = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), truth])
    expected = {"loss": loss, "accuracy": np.mean(logits.argmax(axis=1) == truth)}
    assert run.evaluate(x, y).to_dict() == pytest.approx(expected, rel=1e-5)


def test_evaluate_refuses_what_does_not_fit(run):
    x, y = run.experiment.data.validation
    for bad_x, bad_y, message in [
        (x[:, :4], y, r"shape \(8, 2\), but has shape \(80, 4, 2\)"),
        (x[:0], y[:0], "at least one sample"),
        (x, y[:5], "80 rows but y has 5"),
        (x[:1], ["other"], "'other'"),
        (x * np.nan, y, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.evaluate(bad_x, bad_y)


def test_regression_has_no_accuracy():
    x = cases.signals().train[0]
    data = wb.Dataset(x, x[:, 0, 0] - x[:, 1, 1])
    model = nn.Sequential([nn.Flatten(), nn.Dense(1)])
    run = wb.Experiment(model, data, steps=wb.Steps(20, batch_size=32), optimizer=optim.SGD(0.3)).run(progress=False)
    assert run.history["val_accuracy"].isna().all()
    assert run.evaluate(*data.validation)["loss"] < 1e-3
    with pytest.raises(ValueError, match="1 values a sample, not 2"):
        run.evaluate(x, x[:, 0])


def test_reports_repeat_the_history_and_count_batches():
    reports = []
    run = cases.experiment().run(progress=reports.append)
    rows = [dataclasses.asdict(report) for report in reports if isinstance(report, wb.SuperbatchReport)]
    assert [{name: row[name] for name in run.history} for row in rows] == run.history.to_dict("records")
    assert list(rows[0]) == [*run.history, "total_seconds", "seconds_left"]
    assert rows[-1]["seconds_left"] == 0
    batches = [report for report in reports if isinstance(report, wb.BatchReport)]
    assert {report.superbatch for report in batches} == {1, 2, 3, 4}
    assert all(1 <= report.batches_done <= report.batches == 12 for report in batches)
    assert all(0 < report.samples_per_second < np.inf and 0 <= report.seconds_left < np.inf for report in batches)


@pytest.fixture
def calls(monkeypatch):
    """The length of each call to the engine, under a clock in which a step takes 1 ms and nothing else any time."""
    lengths, train = [], NativeSession.train

    def counted(self, first_step, batches, *rest):
        lengths.append(len(batches))
        return train(self, first_step, batches, *rest)

    cases.experiment().run(progress=False)  # a lap that compiles is not timed
    monkeypatch.setattr(NativeSession, "train", counted)
    monkeypatch.setattr(meter, "perf_counter", lambda: sum(lengths) / 1000)
    return lengths


def test_times_count_from_the_start_of_this_call(calls):
    reports = []
    cases.experiment().run(progress=False, until_step=24).resume(progress=reports.append)
    assert dataclasses.astuple(reports[0]) == pytest.approx((3, 1, 12, 70_000, 0.011))
    third = next(report for report in reports if isinstance(report, wb.SuperbatchReport))
    assert (third.seconds, third.total_seconds, third.seconds_left) == pytest.approx((0.012, 0.012, 0.012))


def test_the_engine_gets_about_50_ms_a_call_even_with_a_cut_at_every_step(calls):
    steps = wb.Steps(1, batch_size=70, batches_per_superbatch=1000)
    cases.experiment(steps=steps, pruning=wb.Pruning(wb.Cubic(0, 900, 0.8))).run(progress=False)
    assert max(calls) <= 50
    assert len(calls) <= 22


def test_the_default_progress_is_text_outside_a_notebook(capsys):
    cases.experiment().run()
    assert len("".join(capsys.readouterr()).splitlines()) >= 4
    cases.experiment().run(progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("until_step", [20, None])
def test_a_run_that_has_ended_holds_no_engine_and_no_cycle(monkeypatch, until_step):
    sessions = []

    def tracked(engine, *arguments):
        sessions.append(weakref.ref(session := NativeSession(*arguments)))
        return session

    monkeypatch.setattr(NativeEngine, "open", tracked)
    run = cases.experiment().run(progress=False, until_step=until_step)
    gc.collect()
    assert [session() for session in sessions] == [None]
    watched = weakref.ref(run)
    del run
    assert watched() is None


def test_a_pickled_run_reads_the_same_and_resumes(run):
    assert cases.result(pickle.loads(pickle.dumps(run))) == cases.result(run)
    paused = pickle.loads(pickle.dumps(run.experiment.run(progress=False, until_step=20)))
    assert cases.result(paused.resume(progress=False)) == cases.result(run)
