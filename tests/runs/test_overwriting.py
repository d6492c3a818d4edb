"""No call that writes a file destroys what it did not write, and `checkpoint=` destroys no other run."""

import os
import threading

import numpy as np
import pytest

import workbench as wb
from tests.files import released_7d5b598
from tests.training import cases
from workbench import optim

FOREIGN = [b"x,y\n1,2\n", b"1\n", b"<!doctype html>\n<html>mine</html>", b"/* Mine. */\n", b"\x08\x08\x12\x07pytorch"]
WRITERS = ["network", "quantized", "run", "onnx", "c", "report"]


@pytest.fixture(scope="module")
def writers():
    """Each writes the file at the path that `path_for` gives."""
    run = released_7d5b598.small().run(progress=False)
    quantized, tuner = run.network.quantize(cases.signals()), wb.Tuner(released_7d5b598.small())
    tuner.close()
    return {
        "network": run.network.save,
        "quantized": quantized.save,
        "run": run.save,
        "onnx": lambda path: pytest.importorskip("onnx") and wb.interop.to_onnx(run.network, path),
        "c": lambda path: quantized.to_c(path.parent),
        "report": tuner.report,
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def path_for(writer, folder):
    return folder / ("model.c" if writer == "c" else "model.bin")


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_replaces_only_its_own_kind_of_file(writers, name, tmp_path):
    path, written = path_for(name, tmp_path), {}
    for other, write in writers.items():
        write(path_for(other, tmp_path))
        written[other] = path_for(other, tmp_path).read_bytes()
        for file in tmp_path.iterdir():
            file.unlink()
    own = written.pop(name)
    for content in [*FOREIGN, *written.values()]:
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match=rf"{path.name} exists and is not .* choose another name"):
            writers[name](path)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
    cut_short = [] if name == "c" else [own[: len(own) // 2]]  # Of C, that cannot be told from a user's edit.
    for content in (own, *cut_short, b""):
        path.write_bytes(content)
        writers[name](path)
        assert len(path.read_bytes()) == len(own)


def steps_in(folder):
    return {file.name: wb.load_run(file).step for file in folder.iterdir()}


def test_a_checkpoint_refuses_any_file_but_a_run_before_it_trains(writers, path):
    writers["network"](path)
    for content in (path.read_bytes(), *FOREIGN):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="is not a saved run"):
            released_7d5b598.small().run(progress=lambda _: pytest.fail("it trained"), checkpoint=path)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"optimizer": optim.SGD(0.1)},
        {"pruning": wb.Pruning(wb.OneShot(40, 0.5))},
        {"loss": wb.Loss(label_smoothing=0.1)},
        {"model": cases.plain_model()},
        {"data": cases.signals(1)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_checkpoint_keeps_another_experiments_run_beside_it(path, change):
    released_7d5b598.small().run(progress=False, until_step=12, checkpoint=path)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match=r"held another run, which is now in run\.kept-1\.safetensors"):
        released_7d5b598.small().replace(**change).run(progress=False, checkpoint=path)
    assert steps_in(path.parent) == {"run.safetensors": 48, "run.kept-1.safetensors": 12}
    assert path.with_name("run.kept-1.safetensors").read_bytes() == before


def test_two_criteria_of_one_name_are_two_experiments(path):
    def with_sign(sign):
        return cases.experiment(pruning=wb.Pruning(cases.CUBIC, criterion=lambda layer: sign * np.abs(layer.weights)))

    for _ in range(2):
        with_sign(1).run(progress=False, checkpoint=path)
    with pytest.warns(UserWarning, match="held another run"):
        with_sign(-1).run(progress=False, checkpoint=path)
    assert len(steps_in(path.parent)) == 2


def test_a_script_that_starts_again_keeps_its_progress_until_it_has_caught_up(path):
    def look(report):
        if isinstance(report, wb.SuperbatchReport):
            on_disk.append(wb.load_run(path).step)

    on_disk = []
    cases.experiment().run(progress=False, until_step=30, checkpoint=path)
    cases.experiment().run(progress=look, checkpoint=path)
    assert on_disk == [30, 30, 36, 48]
    assert steps_in(path.parent) == {"run.safetensors": 48}
    with pytest.raises(ZeroDivisionError):
        cases.experiment().run(progress=lambda _: 1 / 0, checkpoint=path)
    assert steps_in(path.parent) == {"run.safetensors": 48}
    for step in (19, 18):
        cases.experiment().run(progress=False, until_step=step, checkpoint=path)
        assert wb.load_run(path).step == step
    assert sorted(steps_in(path.parent).values()) == [18, 19, 48]


def test_a_run_that_cannot_be_read_is_kept(path):
    released_7d5b598.small().run(progress=False, checkpoint=path)
    path.write_bytes(newer := path.read_bytes().replace(b'version\\":3', b'version\\":9'))
    with pytest.warns(UserWarning, match="held another run"):
        released_7d5b598.small().run(progress=False, checkpoint=path)
    assert path.with_name("run.kept-1.safetensors").read_bytes() == newer


def test_two_live_runs_on_one_path_each_keep_a_file(path):
    def meet(report):
        if isinstance(report, wb.SuperbatchReport):
            both.wait(300)

    both = threading.Barrier(2)
    runs = [released_7d5b598.small().replace(seed=seed).run(progress=False, until_step=0) for seed in range(2)]
    for run in runs:
        run.resume(progress=meet, checkpoint=path, background=True)
    with pytest.warns(UserWarning, match="kept-1"):
        _ = [run.wait() for run in runs]
    saved = [wb.load_run(file) for file in path.parent.iterdir()]
    assert {(run.experiment.seed, run.step) for run in saved} == {(0, 48), (1, 48)}


def test_a_folder_of_runs_overlooks_the_hidden_files_of_macos(tmp_path):
    def first_sweep_then_tuner():
        trained = wb.sweep(released_7d5b598.small(), {"dense": None}, seeds=4, directory=tmp_path, progress=False)
        tuner = wb.Tuner(
            released_7d5b598.small().replace(pruning=released_7d5b598.VARIANTS["weights"]), directory=tmp_path
        )
        known = len(tuner.runs)
        tuner.train()
        tuner.wait()
        tuner.close()
        return trained._study.tally._trained, known, tuner._state.notes

    assert first_sweep_then_tuner() == (4, 0, [])
    for number, name in enumerate(os.listdir(tmp_path)):
        (tmp_path / f"._{name}").write_bytes(b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X" + bytes(100))
        if number % 2:  # Some file systems list the newest first, and some last.
            (tmp_path / name).rename(tmp_path / "moved").rename(tmp_path / name)
    assert first_sweep_then_tuner() == (0, 2, [])


@pytest.mark.parametrize("is_a_run", [True, False])
def test_a_study_keeps_a_file_that_has_the_name_of_one_of_its_runs(tmp_path, is_a_run):
    def sweep():
        return wb.sweep(released_7d5b598.small(), {"dense": None}, seeds=1, directory=tmp_path, progress=False)

    sweep()
    (path,) = tmp_path.iterdir()
    cases.experiment().run(progress=False).save(path)
    path.write_bytes(content := path.read_bytes() if is_a_run else FOREIGN[0])
    with pytest.warns(UserWarning, match="trained again"):
        sweep()
    assert path.read_bytes() == content
    assert sweep()._study.tally._trained == 0
