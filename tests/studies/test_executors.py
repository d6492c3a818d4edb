import multiprocessing
import os
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import workbench as wb
from tests.studies import small
from workbench import optim
from workbench._studies import executors

pytestmark = pytest.mark.slow


def spawned_pool(workers):
    return ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def pool():
    with spawned_pool(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(3) as threads:
        yield threads


@pytest.fixture(params=["pool", "client"])
def remote(request):
    return request.getfixturevalue(request.param)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_as_in_process(result, variants, **options):
    here = wb.sweep(small.experiment(), variants, progress=False, **options)
    assert_frame_equal(small.without_times(result.table), small.without_times(here.table), check_exact=True)


@pytest.mark.parametrize("kind", ["threads", "pool", "client"])
def test_every_executor_gives_the_same_table(kind, request, tmp_path):
    exponent = 0.5

    def from_a_notebook(layer):
        return abs(layer.weights) ** exponent * layer.rng.random(layer.weights.shape)

    experiment = small.experiment()
    variants = small.variants() | {
        "mine": small.cubic(criterion=from_a_notebook),
        "wild": experiment.replace(optimizer=optim.SGD(1e30)),
    }
    result = wb.sweep(experiment, variants, executor=request.getfixturevalue(kind), directory=tmp_path, progress=False)
    assert_same_as_in_process(result, variants)
    assert result.table["status"].tolist() == ["finished"] * 15 + ["failed"] * 3
    assert len(list(tmp_path.iterdir())) == 15
    assert result.runs["mine", 2].experiment.data is experiment.data
    assert result.runs["mine", 2].experiment.pruning.criterion is from_a_notebook
    with pytest.raises(wb.DivergedError):
        result.runs["wild", 0].wait()


def test_every_executor_searches_alike(remote):
    pytest.importorskip("optuna")
    there, here = (
        wb.search(small.experiment(), trials=12, seeds=1, executor=executor, progress=False)
        for executor in (remote, None)
    )
    assert_frame_equal(small.without_times(there.table), small.without_times(here.table), check_exact=True)
    assert_frame_equal(there.confirmation.summary(), here.confirmation.summary(), check_exact=True)


def data_that_logs_its_arrivals(log):
    """Wherever it is unpickled, it appends that process's id to the log."""

    def arrive():
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return Tag()

    class Tag:
        def __reduce__(self):
            return arrive, ()

    data = small.data(rows=20_000)
    vars(data)["tag"] = Tag()
    return data


def meeting_of_two_workers(folder):
    """A criterion that goes on only once two processes have reached it, and notes their thread counts."""

    def criterion(layer):
        from workbench._kernels.runtime.threads import thread_count

        Path(folder, f"worker {os.getpid()} {thread_count()}").touch()
        deadline = time.monotonic() + 60
        while len(list(Path(folder).glob("worker *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        return abs(layer.weights)

    return criterion


def test_data_reaches_each_worker_once_and_cores_are_shared(remote, tmp_path, monkeypatch):
    returned, unpack = [], executors.unpack_outcome
    monkeypatch.setattr(
        executors,
        "unpack_outcome",
        lambda packed, experiment: returned.append(len(packed)) or unpack(packed, experiment),
    )
    experiment = small.experiment(data=data_that_logs_its_arrivals(tmp_path / "log"))
    variants = {"mine": small.cubic(criterion=meeting_of_two_workers(tmp_path))}
    wb.sweep(experiment, variants, seeds=10, executor=remote, progress=False)

    _, processes, thread_counts = zip(*(path.name.split() for path in tmp_path.glob("worker *")), strict=True)
    assert len(set(processes)) == 2
    assert sorted((tmp_path / "log").read_text().split()) == sorted(set(processes))
    assert max(map(int, thread_counts)) <= max(1, os.cpu_count() // 2)
    assert len(returned) == 10
    assert max(returned) < experiment.data.train[0].nbytes / 20


def test_a_worker_on_another_machine_gets_the_data_with_a_job(pool, monkeypatch):
    attachments, submit = [], pool.submit

    def without_the_file(function, digest, path, attached, *rest):
        attachments.append(attached)
        return submit(function, digest, path + "-elsewhere", attached, *rest)

    monkeypatch.setattr(pool, "submit", without_the_file)
    experiment = small.experiment(data=small.data(seed=5))
    result = wb.sweep(experiment, {"dense": None}, seeds=20, executor=pool, progress=False)
    assert result.table["status"].tolist() == ["finished"] * 20
    assert 1 <= sum(attached is not None for attached in attachments) < 10


def test_stop_frees_the_workers(remote, tmp_path):
    variants = {"endless": small.cubic(criterion=meeting_of_two_workers(tmp_path))}
    result = wb.sweep(small.endless(), variants, seeds=6, executor=remote, progress=False, background=True)
    until(lambda: len(list(tmp_path.iterdir())) >= 2)
    result.stop()
    assert result.wait().table.empty
    assert remote.submit(abs, -1).result(timeout=60) == 1


def test_a_criterion_that_cannot_travel_is_named(pool):
    lock = threading.Lock()
    variants = {"mine": small.cubic(criterion=lambda layer: lock and abs(layer.weights))}
    with pytest.raises(TypeError, match=r"cannot be sent to the executor's workers.*lock"):
        wb.sweep(small.experiment(), variants, executor=pool, progress=False)


def dies_once(marker):
    """A criterion that ends its process, as the system does to one that is out of memory, while `marker` exists."""

    def criterion(layer):
        try:
            marker.unlink()
        except FileNotFoundError:
            return abs(layer.weights)
        os._exit(9)

    marker.touch()
    return criterion


def test_a_broken_pool_keeps_the_finished_runs(tmp_path):
    variants = {"dense": None, "fatal": small.cubic(criterion=dies_once(tmp_path / "marker")), "after": small.cubic()}
    with spawned_pool(1) as pool:
        with pytest.warns(UserWarning, match="the executor lost the run: BrokenProcessPool") as caught:
            result = wb.sweep(small.experiment(), variants, seeds=1, executor=pool, progress=False)
        assert result.table["status"].tolist() == ["finished", "failed", "failed"]
        assert list(result.runs) == [("dense", 0)]
        assert "'fatal' on seed 0" in str(caught[0].message)
        with pytest.raises(BrokenExecutor):
            wb.sweep(small.experiment(), variants, executor=pool, progress=False)


def test_a_sweep_outlives_a_killed_dask_worker(client, tmp_path):
    before = set(client.run(os.getpid).values())
    variants = small.variants() | {"fatal": small.cubic(criterion=dies_once(tmp_path / "marker"))}
    result = wb.sweep(small.experiment(), variants, executor=client, progress=False)
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1
    assert result.table["status"].tolist() == ["finished"] * 15
    assert_same_as_in_process(result, variants)


def test_a_finished_sweep_leaves_nothing_on_the_cluster(client):
    result = wb.sweep(small.experiment(), {"dense": None}, executor=client, progress=False)
    until(lambda: not [key for key in list(client.cluster.scheduler.tasks) if key.startswith("workbench")])
    assert len(result.runs) == 3


def test_workers_map_the_datas_file_themselves_and_say_when_they_cannot(remote, tmp_path):
    x, y = small.experiment().data.train
    np.save(tmp_path / "x.npy", x)
    experiment = small.experiment().replace(data=wb.Dataset(np.load(tmp_path / "x.npy", mmap_mode="r"), y))
    options = {"seeds": 1, "executor": remote, "progress": False}
    assert wb.sweep(experiment, {"dense": None}, **options).table["status"].tolist() == ["finished"]
    (tmp_path / "x.npy").unlink()  # This process keeps its map, as if the workers were on other machines.
    with pytest.warns(UserWarning, match="memory-mapped from .*x.npy, .*cannot be read"):
        result = wb.sweep(experiment.replace(steps=wb.Steps(1, batch_size=8)), {"dense": None}, **options)
    assert result.table["status"].tolist() == ["failed"]
