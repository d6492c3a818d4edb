"""Handing jobs to a Dask cluster. Dask places them, and runs them again when a worker dies."""

import pickle
import sys
import uuid
from concurrent.futures import Future
from typing import Any, cast

from workbench._extras import require
from workbench._studies.pickling import pack, train_packed, unpack_outcome
from workbench._studies.plan import Job
from workbench._studies.worker import Outcome, Worker
from workbench._training.experiment import Experiment


class DaskDispatcher:
    capacity, compiling = sys.maxsize, False

    def __init__(self, client: Any, bases: list[Experiment]) -> None:
        self._client, self._bases = client, bases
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

    def partly_done(self) -> float:
        return 0.0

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
