"""Runs of the standard jobs, each in its own process. A run is made once, whichever sections ask for it."""

import functools
import importlib
import statistics
from collections.abc import Sequence

import workbench as wb
from benchmarks.jobs import Job, Outcome, job_data
from benchmarks.timing import in_own_process

OURS = "workbench"
_MODULES = {
    OURS: "benchmarks.jobs",
    "TorchModel": "benchmarks.modules",
    "PyTorch": "benchmarks.peers.with_torch",
    "JAX": "benchmarks.peers.with_jax",
}
_ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def seeds(quick: bool) -> range:
    return range(1 if quick else 3)


def _train(library: str, job: Job, data: wb.Dataset, seed: int) -> Outcome:
    return importlib.import_module(_MODULES[library]).train(job, data, seed)


@functools.cache
def _outcome(library: str, job: Job, seed: int, only_avx2: bool) -> Outcome:
    return in_own_process(_train, library, job, job_data(job.quick), seed, env=_ONLY_AVX2 if only_avx2 else None)


def outcome_of(library: str, job: Job, seed: int) -> Outcome:
    return _outcome(library, job, seed, False)


def alternate(entries: Sequence[tuple[str, Job]], *, only_avx2: bool = False) -> list[list[Outcome]]:
    """For each (library, job), its outcomes on three seeds. The entries take turns, so that they share any noise."""
    rounds = [
        [_outcome(library, job, seed, only_avx2) for library, job in entries] for seed in seeds(entries[0][1].quick)
    ]
    return [list(outcomes) for outcomes in zip(*rounds, strict=True)]


def trained_network(job: Job) -> wb.Network:
    return outcome_of(OURS, job, 0).network


def median_time(outcomes: Sequence[Outcome]) -> float:
    return statistics.median(outcome.seconds for outcome in outcomes)


def mean_accuracy(outcomes: Sequence[Outcome]) -> float:
    """In percent."""
    return 100 * statistics.mean(outcome.accuracy for outcome in outcomes)
