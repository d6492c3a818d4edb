"""Handing jobs to whatever runs them: threads of this process, a concurrent.futures executor or a Dask cluster."""

import hashlib
import pickle
import sys
import tempfile
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

from workbench._extras import require
from workbench._forking import Lock
from workbench._kernels.runtime.threads import thread_count
from workbench._runs.experiment import Experiment
from workbench._studies.plan import Job
from workbench._studies.worker import Outcome, Worker, pack, train_packed, unpack_outcome

_DEFAULT_WORKER_COUNT = 32


class Dispatcher(ABC):
    """Gets one study's jobs to its workers, and their outcomes back."""

    capacity: int
    """How many jobs to keep submitted."""

    compiling = False
    """Whether a job is known to be waiting for a kernel to compile."""

    @abstractmethod
    def submit(self, job: Job, unfinished: int) -> Future[Any]:
        """Start a job, one of `unfinished` that are still to end."""

    @abstractmethod
    def collect(self, job: Job, result: Any) -> Outcome | None:
        """Read a future's result; None means that the job must be submitted again."""

    def partly_done(self) -> float:
        """How many runs' worth of work the jobs in flight have done, where that can be seen."""
        return 0.0

    @abstractmethod
    def close(self) -> None:
        """Stop the jobs in flight, and free what was sent."""


def check_executor(executor: object) -> None:
    if executor is not None and not isinstance(executor, Executor) and not _is_dask_client(executor):
        hint = "; pass Client(cluster)" if hasattr(executor, "scheduler_address") else ""
        raise TypeError(
            f"executor ({executor!r}) must be None, a concurrent.futures executor or a dask.distributed Client{hint}"
        )


def _is_dask_client(executor: object) -> bool:
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client)


def dispatcher_for(executor: Any, bases: list[Experiment], *, one_at_a_time: bool) -> Dispatcher:
    if executor is None:
        size = 1 if one_at_a_time else thread_count()
        return ThreadDispatcher(ThreadPoolExecutor(size, thread_name_prefix="workbench-study"), bases, owned=True)
    if isinstance(executor, ThreadPoolExecutor):
        return ThreadDispatcher(executor, bases, owned=False)
    if isinstance(executor, Executor):
        return ProcessDispatcher(executor, bases)
    return DaskDispatcher(executor, bases)


def _worker_count(executor: Executor) -> int:
    """An executor's number of workers. The standard pools, loky and mpi4py each have one of these attributes."""
    return int(
        getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None) or _DEFAULT_WORKER_COUNT
    )


def _threads_per_job(capacity: int, unfinished: int) -> int:
    return max(1, thread_count() // min(capacity, unfinished))


class ThreadDispatcher(Dispatcher):
    """Trains in threads of this process, and copies nothing. The kernels release the GIL, so the runs overlap."""

    def __init__(self, executor: ThreadPoolExecutor, bases: list[Experiment], *, owned: bool) -> None:
        self.capacity = _worker_count(executor)
        self._executor = executor
        self._owned = owned
        self._worker = Worker(bases)
        self._closed = threading.Event()
        self._shares_done: dict[Job, float] = {}

    def submit(self, job: Job, unfinished: int) -> Future[Any]:
        def keep_going(share_done: float) -> bool:
            self._shares_done[job] = share_done
            self.compiling = False
            return not self._closed.is_set()

        def note_compiling() -> None:
            self.compiling = True

        threads = _threads_per_job(self.capacity, unfinished)
        return self._executor.submit(self._worker.train, job, threads, keep_going, note_compiling)

    def collect(self, job: Job, result: Outcome) -> Outcome:
        self._shares_done.pop(job, None)
        return result

    def partly_done(self) -> float:
        return sum(self._shares_done.copy().values())

    def close(self) -> None:
        self._closed.set()
        self._shares_done.clear()
        self._worker.close()
        if self._owned:
            self._executor.shutdown(cancel_futures=True)


class ProcessDispatcher(Dispatcher):
    """Trains in other processes, which each read the data once, from a temporary file, and keep it between jobs.

    An executor cannot address a particular worker. So one that cannot see the file (it is on another machine) says
    so, and gets that job again with the data attached.
    """

    def __init__(self, executor: Executor, bases: list[Experiment]) -> None:
        self.capacity = _worker_count(executor)
        self._executor = executor
        self._bases = bases
        packed = pack(bases)
        self._digest = hashlib.sha256(packed).hexdigest()
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-study-", ignore_cleanup_errors=True)
        self._path = Path(self._folder.name, "experiments")
        self._path.write_bytes(packed)
        self._undelivered: set[Job] = set()

    def submit(self, job: Job, unfinished: int) -> Future[Any]:
        attached = self._path.read_bytes() if job in self._undelivered else None
        threads = _threads_per_job(self.capacity, unfinished)
        return self._executor.submit(_train_in_process, self._digest, str(self._path), attached, pack(job), threads)

    def collect(self, job: Job, result: bytes | None) -> Outcome | None:
        if result is None:
            self._undelivered.add(job)
            return None
        return unpack_outcome(result, job.experiment(self._bases))

    def close(self) -> None:
        self._folder.cleanup()


# In a worker process: what the last studies sent. Two, so that two studies can take turns on one pool.
_cached_workers: dict[str, Worker] = {}
_cache_lock = Lock()


def _train_in_process(digest: str, path: str, attached: bytes | None, packed_job: bytes, threads: int) -> bytes | None:
    file = Path(path)
    sees_file = file.exists()
    with _cache_lock:
        worker = _cached_workers.pop(digest, None)
        if worker is None:
            packed = attached or (file.read_bytes() if sees_file else b"")
            if hashlib.sha256(packed).hexdigest() != digest:
                return None
            worker = Worker(pickle.loads(packed))
        _cached_workers[digest] = worker
        for stale in list(_cached_workers)[:-2]:
            del _cached_workers[stale]
    # The driver removes the file when the study ends, which is how Stop reaches a run in another process.
    with _one_torch_thread() if worker.uses_torch else nullcontext():
        return train_packed(worker, packed_job, threads, lambda _: file.exists() or not sees_file)


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Limit PyTorch to one thread. Its threads hang in a forked child, and its bits depend on their number."""
    torch = require("torch", "torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class DaskDispatcher(Dispatcher):
    """Trains on a Dask cluster, which places the jobs and runs them again when a worker dies."""

    capacity = sys.maxsize

    def __init__(self, client: Any, bases: list[Experiment]) -> None:
        self._client = client
        self._bases = bases
        # A task's result, not scattered data: the scheduler can make it again if every worker that held it dies, and
        # needs no worker to be up yet. Dask copies it to each worker once, and frees it when this future goes.
        # It counts the result as tiny, which is as well: it neither spills it nor crowds the runs on its first holder.
        with require("dask", "dask").config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
            self._worker = client.submit(_unpack_worker, pack(bases), key=_key("data"))

    def submit(self, job: Job, unfinished: int) -> Future[Any]:
        return cast("Future[Any]", self._client.submit(_train_on_cluster, self._worker, pack(job), key=_key("run")))

    def collect(self, job: Job, result: bytes) -> Outcome | None:
        outcome = unpack_outcome(result, job.experiment(self._bases))
        # The scheduler may call a task off and then want it after all.
        return None if outcome.status == "stopped" else outcome

    def close(self) -> None:
        self._worker.release()


def _key(kind: str) -> str:
    return f"workbench_{kind}-{uuid.uuid4().hex}"


def _unpack_worker(packed: bytes) -> Worker:
    return Worker(pickle.loads(packed))


def _train_on_cluster(worker: Worker, packed_job: bytes) -> bytes:
    host = require("distributed", "dask").get_worker()
    task = host.state.tasks.get(host.get_current_task())

    def keep_going(share_done: float) -> bool:
        """Dask cannot interrupt a task that has begun, but it marks it."""
        return task is None or task.state != "cancelled"

    # One thread: Dask gives a worker as many tasks at once as it has cores.
    return train_packed(worker, packed_job, 1, keep_going)
