import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import workbench as wb
from tests.studies import small
from workbench import nn, optim
from workbench._studies.worker import Worker


@pytest.fixture
def trained(monkeypatch):
    """The (label, seed) of each job that is really trained."""
    jobs, train = [], Worker.train

    def noting(self, job, *rest):
        jobs.append((job.label, job.seed))
        return train(self, job, *rest)

    monkeypatch.setattr(Worker, "train", noting)
    return jobs


def sweep_into(directory, variants, experiment=None, seeds=1):
    return wb.sweep(experiment or small.experiment(), variants, seeds=seeds, directory=directory, progress=False)


def test_a_second_call_trains_only_what_is_new(tmp_path, trained):
    first = sweep_into(tmp_path / "made" / "here", small.variants())
    trained.clear()
    again = sweep_into(tmp_path / "made" / "here", small.variants())
    assert trained == []
    assert_frame_equal(again.table, first.table)
    x, y = small.data().validation
    assert again.runs["cubic", 0].evaluate(x, y).equals(first.runs["cubic", 0].evaluate(x, y))

    sweep_into(tmp_path / "made" / "here", {"renamed": small.cubic(), "new": small.cubic(0.7)}, seeds=2)
    assert sorted(trained) == [("new", 0), ("new", 1), ("renamed", 1)]


def edited_data(part, column):
    pairs = {name: [np.array(array) for array in getattr(small.data(), name)] for name in ("train", "validation")}
    pairs[part][column][-1] = (pairs[part][column][-1] + 1) % 3
    return wb.Dataset(*pairs["train"], validation=tuple(pairs["validation"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"pruning": small.cubic(0.8001)},
        {"pruning": small.cubic(allocation="uniform")},
        {"optimizer": optim.AdamW(2e-2, eps=1e-7)},
        {"steps": wb.Steps(4, batch_size=31, batches_per_superbatch=10)},
        {"model": nn.Sequential([nn.Dense(24), nn.Tanh(), nn.Dense(3)])},
        {"model": small.experiment().model.build((12,), seed=1)},
        {"data": edited_data("train", 0)},
        {"data": edited_data("train", 1)},
        {"data": edited_data("validation", 0)},
        {"data": edited_data("validation", 1)},
        {"seed": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_any_change_is_trained_anew(tmp_path, trained, changes):
    for experiment in (small.experiment(), small.experiment(**changes)):
        sweep_into(tmp_path, {"same label": experiment.pruning}, experiment)
    assert len(trained) == len(list(tmp_path.iterdir())) == 2


def test_a_starting_network_is_known_by_its_weights(tmp_path, trained):
    network = small.experiment().model.build((12,))
    for change in (0, 0, 1e-3):
        network.params["dense_1"][wb.Buffer.WEIGHTS][0, 0] += change
        result = sweep_into(tmp_path, {"cubic": small.cubic()}, small.experiment(model=network))
        assert result.table["status"].tolist() == ["finished"]
    assert len(trained) == 2


def test_a_users_criterion_is_saved_but_never_reused(tmp_path, trained):
    for _ in range(2):
        sweep_into(tmp_path, {"mine": small.cubic(criterion=lambda layer: abs(layer.weights))})
    assert len(trained) == 2
    assert [wb.load_run(path).status for path in tmp_path.iterdir()] == ["finished"] * 2


@pytest.mark.parametrize("damage", ["truncated", "swapped"])
def test_a_file_that_is_not_what_its_name_says_is_trained_again(tmp_path, trained, damage):
    variants = {"dense": None, "cubic": small.cubic()}
    first = sweep_into(tmp_path, variants)
    cubic, dense = sorted(tmp_path.iterdir())
    if damage == "truncated":
        cubic.write_bytes(cubic.read_bytes()[:-9])
    else:
        shutil.copy(dense, cubic)
    trained.clear()
    with pytest.warns(UserWarning, match=f"{cubic.name}.*trained again"):
        again = sweep_into(tmp_path, variants)
    assert_frame_equal(small.without_times(again.table), small.without_times(first.table))
    sweep_into(tmp_path, variants)
    assert trained == [("cubic", 0)]


def test_labels_cannot_leave_the_directory(tmp_path):
    labels = ["../up", "C:\\a|b*?", "日本語", "x" * 400]
    sweep_into(tmp_path / "runs", {label: small.cubic(0.5 + index / 10) for index, label in enumerate(labels)})
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert sorted(path.name.split("-")[0] for path in (tmp_path / "runs").iterdir()) == ["C_a_b", "run", "up", "x" * 40]


def test_a_full_disk_loses_no_run(tmp_path, monkeypatch):
    def full(run, path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(wb.Run, "save", full)
    with pytest.warns(UserWarning, match=r"finished but could not be saved.*No space left"):
        result = sweep_into(tmp_path, small.variants())
    assert len(result.runs) == 4


KILLED_DRIVER = """
import sys
import workbench as wb
from tests.studies import small

def wait_to_be_killed(report):
    if report.runs_done == 5:
        print("five done", flush=True)
        sys.stdin.read()

wb.sweep(small.experiment(), small.variants(), directory=sys.argv[1], progress=wait_to_be_killed)
"""


@pytest.mark.slow
def test_after_the_driver_is_killed_the_next_call_finishes_the_rest(tmp_path, trained):
    command, pipe = [sys.executable, "-c", KILLED_DRIVER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True) as driver:
        said = driver.stdout.readline()
        driver.kill()
    assert said == "five done\n"
    result = sweep_into(tmp_path, small.variants(), seeds=3)
    assert len(trained) == 12 - 5
    assert_frame_equal(
        small.without_times(result.table), small.without_times(sweep_into(None, small.variants(), seeds=3).table)
    )
