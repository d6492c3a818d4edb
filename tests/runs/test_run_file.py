import errno
import os
import sys
import time

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import optim
from workbench._runs.experiment import record_of

LONG = wb.Steps(150, batch_size=70, batches_per_superbatch=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("until_step", [0, 12, 29, None])
def test_a_run_without_its_data_reads_the_same_and_saves_again(path, until_step):
    run = cases.experiment().run(progress=False, until_step=until_step)
    record_of(run).notes = {"label": "<b>é</b>", "pinned": True}
    run.save(path)
    saved, loaded = path.read_bytes(), wb.load_run(str(path))
    assert cases.result(loaded) == cases.result(run)
    assert loaded.history.equals(run.history)
    assert record_of(loaded).notes == record_of(run).notes
    for name in ("model", "steps", "optimizer", "pruning", "seed", "total_steps"):
        assert getattr(loaded.experiment, name) == getattr(run.experiment, name)
    assert loaded.evaluate(*cases.signals().validation).equals(run.evaluate(*cases.signals().validation))
    loaded.save(path)
    assert path.read_bytes() == saved


def test_without_its_data_it_plots_but_does_not_train(path):
    cases.experiment().run(progress=False, until_step=29).save(path)
    run = wb.load_run(path)
    assert any(axes.lines for axes in run.plot().axes)
    for train in (run.resume, lambda: run.branch(None), run.experiment.run):
        with pytest.raises(ValueError, match=r"without its data; .* load_run\(path, data\)"):
            train()
    assert (run.status, run.step) == ("stopped", 29)


def test_the_network_that_a_run_started_from_is_saved_too(path):
    experiment = cases.experiment(cases.experiment().run(progress=False, until_step=20).network)
    experiment.run(progress=False, until_step=40).save(path)
    again = wb.load_run(path, experiment.data).experiment
    assert cases.result(again.run(progress=False)) == cases.result(experiment.run(progress=False))


def test_a_users_criterion_is_needed_again(path):
    pruning = wb.Pruning(cases.CUBIC, criterion=cases.noisy_saliency, allocation="uniform")
    cases.experiment(pruning=pruning).run(progress=False, until_step=20).save(path)
    with pytest.raises(ValueError, match="criterion=noisy_saliency"):
        wb.load_run(path, cases.signals()).resume()
    assert wb.load_run(path, criterion=cases.noisy_saliency).experiment.pruning == pruning
    cases.experiment().run(progress=False, until_step=0).save(path)
    with pytest.raises(ValueError, match="must be left out"):
        wb.load_run(path, criterion=cases.noisy_saliency)


def test_a_failed_run_loads_as_failed(path):
    with pytest.raises(wb.DivergedError) as caught:
        cases.experiment(optimizer=optim.SGD(1e30)).run(progress=False)
    caught.value.run.save(path)
    assert wb.load_run(path).status == "failed"
    with pytest.raises(wb.DivergedError, match="diverged"):
        wb.load_run(path).wait()


def test_different_data_gets_an_error_that_says_how(path):
    cases.experiment().run(progress=False, until_step=5).save(path)
    (x, y), (val_x, val_y) = cases.signals().train, cases.signals().validation
    nudged = x.copy()
    nudged[100, 3, 1] += 0.001
    for data, message in [
        (wb.Dataset(nudged, y, validation=(val_x, val_y)), "its values"),
        (wb.Dataset(x, y, validation=(val_x[1:], val_y[1:])), "validation split"),
        (wb.Dataset(x[1:], y[1:], validation=(val_x, val_y)), "training samples is 319, and was 320"),
        (wb.Dataset(x[:, :4], y), r"sample is \(4, 2\), and was \(8, 2\)"),
        (wb.Dataset(x, np.char.upper(y)), r"classes is \['HIGH'"),
        (wb.Dataset(x, x[:, 0, 0]), "task is 'regression'"),
    ]:
        with pytest.raises(ValueError, match=f"is different: .*{message}"):
            wb.load_run(path, data)
    with pytest.raises(TypeError, match="must be the Dataset"):
        wb.load_run(path, (x, y))


def test_a_checkpoint_is_rewritten_after_each_superbatch_and_at_a_pause(path):
    def look(report):
        if isinstance(report, wb.SuperbatchReport):
            seen.append((wb.load_run(path).step, wb.load_run(path).status))

    seen = []
    run = cases.experiment().run(progress=look, checkpoint=path, until_step=29)
    assert wb.load_run(path).step == 29
    run.resume(progress=look, checkpoint=path)
    assert seen == [(12, "stopped"), (24, "stopped"), (36, "stopped"), (48, "finished")]
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture(scope="module")
def long_result():
    return cases.result(cases.experiment(steps=LONG).run(progress=False))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["half written", "written", "renamed", 0.003, 0.041])
def test_a_process_killed_while_checkpointing_leaves_a_file_that_resumes(path, moment, long_result):
    script = f"""
import os, time
moment, syncs, fsync = {moment!r}, iter(range(10**6)), os.fsync

def stall_until_killed(descriptor):
    fsync(descriptor)
    if next(syncs) == (11 if moment == "renamed" and os.name == "posix" else 10):
        if moment == "half written":
            os.ftruncate(descriptor, 1000)
        print("now", flush=True)
        time.sleep(600 if isinstance(moment, str) else 0)

os.fsync = stall_until_killed
cases.experiment(steps=wb.{LONG!r}).run(progress=False, checkpoint=sys.argv[1])
"""
    with cases.python(script, path) as process:
        try:
            assert process.stdout.readline() == "now\n"
            time.sleep(0 if isinstance(moment, str) else moment)
        finally:
            process.kill()
    run = wb.load_run(path, cases.signals())
    assert run.step >= 10
    assert cases.result(run.resume(progress=False)) == long_result


def test_a_full_disk_leaves_the_previous_checkpoint_whole_and_the_run_in_memory(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = cases.experiment().run(progress=False, checkpoint=path, until_step=12)
    previous = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space left.*earlier file is as it was.*run\.safetensors") as caught:
            run.resume(progress=False, checkpoint=path)
    assert caught.value.errno == errno.ENOSPC
    assert (path.read_bytes(), list(path.parent.iterdir())) == (previous, [path])
    assert (run.status, run.step) == ("failed", 24)
    run.resume(progress=False, checkpoint=path)
    assert cases.result(wb.load_run(path)) == cases.result(run.experiment.run(progress=False))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on file size to set")
def test_a_write_that_the_system_cuts_short_leaves_the_previous_file_whole(path):
    cases.experiment().run(progress=False, until_step=12).save(path)
    previous = path.read_bytes()
    script = """
import resource
run = wb.load_run(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
try:
    run.save(sys.argv[1])
except OSError as error:
    print(error)
"""
    assert "earlier file is as it was" in cases.output_of(script, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (previous, [path])
