"""What is too large for a table of 32-bit numbers, for memory or for a file is refused by cause, and at once."""

import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import _memory, nn
from workbench._engines.native.geometry import TapTable
from workbench._engines.native.plan import check_size
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._files import container
from workbench._ops.containers import build_graph


@pytest.fixture
def endless_memory(monkeypatch):
    monkeypatch.setattr(_memory, "total_bytes", lambda: 2**60)


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nn.Flatten(), nn.Dense(1)], (2897, 2897, 1), "'dense_1' has 8,392,609 inputs .* limit of 8,388,608"),
        ([nn.Conv(1, 1)], (2, 2**23 + 1), "'conv_1' has 8,388,609 inputs or input channels"),
        ([nn.Dense(2), nn.Dense(2**23 + 1)], (2,), "'dense_2' has 8,388,609 outputs"),
        ([nn.Dense(2**15)], (2**16,), "'dense_1' has 2,147,483,648 weights"),
        ([nn.Dense(2**15)] * 5, (2**15,), "the model has 5,368,709,120 weights"),
    ],
)
def test_a_model_past_the_32_bit_tables_is_refused(endless_memory, layers, shape, message):
    with pytest.raises(ValueError, match=message):
        check_size(build_graph(nn.Sequential(layers), shape), 1, training=True)


def test_predict_refuses_too_many_inputs(endless_memory):
    with pytest.raises(ValueError, match="over the limit of 8,388,608"):
        nn.Sequential([nn.Dense(1)]).build((2**23 + 1,)).predict(np.zeros((1, 2**23 + 1), np.uint8))


@pytest.mark.parametrize("channels", [3, 2**20, 2**22 - 1, 2**22 + 1, 2**23])
@pytest.mark.parametrize("reach", [0, 1, 7, 2**21, 2**23])
def test_a_taps_shift_and_a_channel_together_fit_an_int32(channels, reach):
    shifts = SparseMatrix.shifts(None, TapTable(None, np.array([0, reach]), channels))
    assert shifts.max() + 256 * (channels - 1) < 2**31


@pytest.mark.parametrize("schedule", [wb.Cubic(0, 10**10, 0.9), wb.Iterative(0, 10**10, 0.9, rounds=10**10)], ids=repr)
def test_too_many_cuts(schedule):
    with pytest.raises(ValueError, match="10,000,000,000 cuts, over the limit of 100,000,000; cut less often"):
        cases.experiment(steps=wb.Steps(10**5, batches_per_superbatch=10**5), pruning=wb.Pruning(schedule))


def rewritten(path, kind, change):
    contents, arrays = container.read(path, kind)
    change(contents)
    path.write_bytes(container.serialized(kind, contents, arrays, version=1))
    return path


@pytest.mark.parametrize("pattern", ["unstructured", "channel", wb.Block(2, 2), wb.NM()], ids=repr)
def test_a_run_file_that_describes_more_than_it_holds_takes_no_memory_to_refuse(tmp_path, pattern):
    pruning = wb.Pruning(wb.OneShot(1, 0.5), pattern=pattern)
    cases.experiment(pruning=pruning).run(progress=False, until_step=0).save(tmp_path / "run")
    rewritten(tmp_path / "run", "run", lambda saved: saved["experiment"]["model"]["layers"][1].update(units=10**7))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is corrupted: array 'params/dense_1/weights'"):
            wb.load_run(tmp_path / "run")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


UNDECODABLE = b"caf\xe9".decode("utf-8", "surrogateescape")


def test_a_layer_name_must_be_unicode():
    with pytest.raises(ValueError, match="must be valid Unicode"):
        nn.Dense(2, name=UNDECODABLE)


def test_a_file_with_such_a_name_still_opens(tmp_path):
    nn.Sequential([nn.ReLU()]).build((3,)).save(tmp_path / "network")
    rewritten(tmp_path / "network", "network", lambda saved: saved["model"]["layers"][0].update(name=UNDECODABLE))
    assert list(wb.load_network(tmp_path / "network").params) == ["caf\\udce9"]


def test_a_class_or_a_sweeps_label_need_not_be(tmp_path):
    data = wb.Dataset(np.eye(20), [UNDECODABLE, "tea"] * 10)
    experiment = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(1, batch_size=4))
    wb.sweep(experiment, {UNDECODABLE: None}, seeds=1, directory=tmp_path, progress=False)
    (path,) = tmp_path.iterdir()
    assert wb.load_run(path, data).network.classes.tolist() == [UNDECODABLE, "tea"]
