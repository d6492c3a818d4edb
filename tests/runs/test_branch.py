import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench._engines.native.session import NativeSession
from workbench._runs.experiment import record_of
from workbench._training import record as snapshots


def assert_branches(parent, pruning, reused, **options):
    before = cases.result(parent)
    branch = parent.branch(pruning, progress=False, **options)
    from_scratch = parent.experiment.replace(pruning=pruning).run(progress=False, **options)
    assert cases.result(branch) == cases.result(from_scratch)
    assert branch.reused_steps == reused
    assert branch.experiment.pruning == pruning
    assert cases.result(parent) == before
    return branch


def cuts(points, **options):
    return wb.Pruning(wb.Piecewise(points), **options)


@pytest.mark.parametrize(
    ("old", "new", "reused"),
    [
        (cuts({17: 0.5}), cuts({17: 0.6}), 17),
        (cuts({17: 0.5}), cuts({30: 0.5}), 17),
        (cuts({17: 0.5}), cuts({16: 0.5}), 12),
        (cuts({17: 0.5}), cuts({11: 0.5}), 0),
        (cuts({17: 0.5}), cuts({17: 0.5, 40: 0.7}), 36),
        (cuts({17: 0.5}), cuts({17: 0.5}), 48),
        (cuts({17: 0.5}), cuts({17: 0.5}, criterion="taylor"), 17),
        (cuts({17: 0.5}), cuts({17: 0.5}, exclude=["dense_2"]), 17),
        (cuts({17: 0.5}), None, 17),
        (cuts({0: 0.5}), None, 0),
        (None, cuts({24: 0.5}), 24),
        (None, cuts({48: 0.5}), 36),
        (None, None, 48),
        (cuts({48: 0.5}), cuts({48: 0.6}), 48),
        (cuts({48: 0.5}), None, 48),
        (cuts({17: 0.5, 48: 0.6}), cuts({17: 0.5}), 36),
        (wb.Pruning(wb.Linear(0, 30, 0.6, frequency=30)), cuts({30: 0.6}), 48),
    ],
)
def test_a_branch_starts_at_the_last_snapshot_before_the_difference(old, new, reused):
    parent = cases.experiment(pruning=old).run(progress=False)
    assert record_of(parent).shared_steps(new) == reused
    assert_branches(parent, new, reused)


def test_shared_steps_are_really_not_trained_again(monkeypatch):
    parent, trained, train = cases.experiment(pruning=None).run(progress=False), [], NativeSession.train

    def noted(self, first_step, batches, *rest):
        trained.extend(range(first_step, first_step + len(batches)))
        return train(self, first_step, batches, *rest)

    monkeypatch.setattr(NativeSession, "train", noted)
    parent.branch(cuts({30: 0.5}), progress=False)
    assert trained == list(range(24, 48))


def test_a_branch_hands_on_the_snapshots_that_it_shares():
    child = assert_branches(cases.experiment(pruning=None).run(progress=False), cuts({40: 0.5}), 36)
    assert_branches(child, cuts({13: 0.5}), 12)
    assert_branches(child, cuts({41: 0.5}), 40)


def test_from_a_stopped_run_and_up_to_a_step():
    parent = cases.experiment(pruning=None).run(progress=False, until_step=29)
    assert_branches(parent, cuts({30: 0.5}), 29)
    assert_branches(parent, cuts({30: 0.5}), 12, until_step=20)


def test_from_a_loaded_run(tmp_path):
    cases.experiment(pruning=None).run(progress=False, until_step=29).save(tmp_path / "run")
    parent = wb.load_run(tmp_path / "run", cases.signals())
    assert_branches(parent, cuts({30: 0.5}), 29)
    assert_branches(parent, cuts({28: 0.5}), 0)


def test_shared_rows_count_the_layers_that_the_branch_prunes():
    network = cases.plain_model().build((8, 2))
    network.params["dense_1"][wb.Buffer.MASK][:6] = False
    parent = cases.experiment(network, pruning=None).run(progress=False)
    branch = assert_branches(parent, cuts({30: 0.5}, exclude=["dense_2"]), 24)
    assert branch.history["sparsity"].tolist() == [0.25, 0.25, 0.5, 0.5]


def test_snapshots_stay_under_the_cap_and_keep_the_one_before_the_first_cut(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 100_000)
    steps = wb.Steps(100, batch_size=16, batches_per_superbatch=2)
    parent = cases.experiment(steps=steps, pruning=cuts({33: 0.5})).run(progress=False)
    assert 50_000 < sum(snapshot.nbytes for snapshot in record_of(parent).snapshots) <= 100_000
    kept = [snapshot.log.step for snapshot in record_of(parent).snapshots]
    assert np.diff([0, *kept, 200]).max() <= 3 * 200 / len(kept)
    assert_branches(parent, cuts({33: 0.6}), 33)


def test_snapshots_are_few_however_long_the_run():
    run = cases.experiment(steps=wb.Steps(100, batch_size=16, batches_per_superbatch=1)).run(progress=False)
    assert len(record_of(run).snapshots) == snapshots.MAX_COUNT


def test_with_no_room_for_snapshots_a_branch_starts_over(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 1)
    assert_branches(cases.experiment().run(progress=False), None, 0)


def test_a_bad_branch_is_refused():
    parent = cases.experiment().run(progress=False)
    with pytest.raises(TypeError, match=r"write Pruning\(schedule\)"):
        parent.branch(cases.CUBIC)
    with pytest.raises(ValueError, match=r"until_step \(-1\)"):
        parent.branch(None, until_step=-1)
