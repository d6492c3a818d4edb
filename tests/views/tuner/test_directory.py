"""Runs that outlast the kernel."""

import shutil

import pytest

import workbench as wb
from tests.views.tuner.helpers import assert_same_bits, blobs, row, small_experiment, text, train
from workbench import nn, optim
from workbench._runs.experiment import record_of


def test_a_new_tuner_finds_the_runs_with_their_labels_pins_and_colours(make_tuner, experiment, tmp_path):
    first = make_tuner(experiment, directory=tmp_path / "new" / "folder")
    for sparsity in (0.5, 0.6, 0.7):
        train(first, final_sparsity=sparsity)
    row(first, "run 1").remove.click()
    row(first, "run 2").pin.click()
    row(first, "run 2").label.value = "../größer <b>"

    second = make_tuner(small_experiment(pruning=None), directory=tmp_path / "new" / "folder")
    assert list(second.runs) == ["dense", "../größer <b>", "run 3"]
    assert [entry.pinned for entry in second._state.runs.entries] == [False, True, False]
    assert second._panel.trade_off.finals.colors == first._panel.trade_off.finals.colors
    for label, run in first.runs.items():
        assert_same_bits(second.runs[label], run)
        assert row(second, label).cells.value == row(first, label).cells.value
    assert train(second).label == "run 4"
    assert_same_bits(second.runs["run 4"], second.experiment.run(progress=False))


def test_tuners_can_share_a_directory(make_tuner, experiment, tmp_path):
    one, two = (make_tuner(experiment, directory=tmp_path) for _ in range(2))
    other_seed = make_tuner(experiment.replace(seed=1), directory=tmp_path)
    for tuner, sparsity in ((one, 0.5), (two, 0.6), (other_seed, 0.7)):
        train(tuner, final_sparsity=sparsity)
    runs = make_tuner(experiment, directory=tmp_path).runs
    assert sorted(run.history["sparsity"].iloc[-1] for run in runs.values()) == [0, 0.5, 0.6]


@pytest.mark.parametrize("fault", ["truncated", "of another experiment"])
def test_a_bad_file_is_reported_and_left_alone(make_tuner, experiment, tmp_path, fault):
    path = tmp_path / train(make_tuner(experiment, directory=tmp_path)).file_name
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        experiment.replace(seed=1).run(progress=False).save(path)
    tuner = make_tuner(experiment, directory=tmp_path)
    assert list(tuner.runs) == ["dense"]
    assert f"{path.name} was skipped" in text(tuner._panel.status.notes)
    assert path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("notes", [None, [], {"number": "1", "label": 5}, {"number": -4, "repeats": {"seeds": 5}}])
def test_a_run_with_odd_notes_is_still_shown(make_tuner, experiment, tmp_path, notes):
    entry = train(make_tuner(experiment, directory=tmp_path))
    record_of(entry.run).notes = {"tuner": notes}
    entry.run.save(tmp_path / entry.file_name)
    assert list(make_tuner(experiment, directory=tmp_path).runs) == ["dense", "run 1"]


def test_a_run_is_kept_in_memory_when_the_directory_fails(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    assert train(tuner).run.status == "finished"
    assert "could not be kept in the directory" in text(tuner._panel.status.notes)


def test_work_done_with_a_users_criterion_is_shown_but_never_reused(make_tuner, tmp_path):
    def tuner_with(sign):
        def score(layer):
            return sign * layer.weights

        pruning = wb.Pruning(wb.OneShot(30, 0.5), criterion=score)
        return make_tuner(small_experiment(pruning=pruning), directory=tmp_path)

    train(tuner_with(1))
    tuner = tuner_with(-1)
    assert "score()" in text(row(tuner, "run 1").cells)
    row(tuner, "run 1").restore.click()
    assert "criterion of your own" in text(tuner._panel.status.notes)
    assert_same_bits(train(tuner).run, tuner.experiment.run(progress=False))
    assert list(tuner.runs) == ["dense", "run 1", "run 2"]


def test_a_stopped_run_resumes_after_a_restart(make_tuner, experiment, tmp_path):
    entry = train(make_tuner(experiment, directory=tmp_path))
    experiment.run(progress=False, until_step=47).save(tmp_path / entry.file_name)
    tuner = make_tuner(experiment, directory=tmp_path)
    assert_same_bits(train(tuner).run, entry.run)
    assert "resumed at step 47" in text(tuner._panel.status.headline)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"steps": wb.Steps(6, batch_size=16), "optimizer": optim.AdamW(0.02)},
        {"model": nn.Sequential([nn.Dense(3)])},
        {"data": wb.Dataset(*blobs().train)},
    ],
    ids=", ".join,
)
def test_it_says_that_runs_belong_to_another_experiment_and_what_differs(make_tuner, experiment, tmp_path, change):
    train(make_tuner(experiment, directory=tmp_path))
    assert text(make_tuner(experiment, directory=tmp_path)._panel.status.notes) == ""
    for _ in ("without runs of its own", "with some"):
        changed = make_tuner(experiment.replace(**change), directory=tmp_path)
        note = text(changed._panel.status.notes)
        assert "has 2 runs that this table does not show" in note
        assert f"another experiment (the latest differs in its {', '.join(change)})" in note
        train(changed)


def test_a_pin_or_a_name_leaves_the_runs_file_alone(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path)
    path = tmp_path / train(tuner).file_name
    content = path.read_bytes()
    for label in ("first", "second"):  # The second Tuner has loaded the run.
        line = row(tuner, list(tuner.runs)[-1])
        line.pin.click()
        line.label.value = label
        tuner = make_tuner(experiment, directory=tmp_path)
        assert tuner.table.set_index("label")["pinned"].to_dict() == {"dense": False, label: label == "first"}
    assert path.read_bytes() == content
    row(tuner, "second").remove.click()
    assert list(tmp_path.glob(f"{path.stem}*")) == []
    row(tuner, "second").undo.click()
    assert list(make_tuner(experiment, directory=tmp_path).runs) == ["dense", "second"]


def test_a_run_that_is_carried_on_is_written_again_with_its_latest_name(make_tuner, experiment, tmp_path):
    path = tmp_path / train(make_tuner(experiment, directory=tmp_path)).file_name
    experiment.run(progress=False, until_step=47).save(path)
    tuner = make_tuner(experiment, directory=tmp_path)
    row(tuner, "run 1").label.value = "mine"
    train(tuner)
    assert make_tuner(experiment, directory=tmp_path).runs["mine"].status == "finished"


@pytest.mark.parametrize("content", [b"", b'{"tuner": {"lab', b"[1]", b"\xff\xfe\x00", b"[" * 100_000], ids=len)
def test_damaged_notes_cost_only_the_later_changes(make_tuner, experiment, tmp_path, content):
    path = tmp_path / train(make_tuner(experiment, directory=tmp_path)).file_name
    path.with_suffix(".json").write_bytes(content)
    tuner = make_tuner(experiment, directory=tmp_path)
    assert f"{path.stem}.json could not be read" in text(tuner._panel.status.notes)
    row(tuner, "run 1").label.value = "mine"
    assert list(make_tuner(experiment, directory=tmp_path).runs) == ["dense", "mine"]
