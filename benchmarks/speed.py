"""The standard jobs beside PyTorch and JAX."""

from dataclasses import replace

from benchmarks import hardware
from benchmarks.contest import OURS, alternate, mean_accuracy, median_time
from benchmarks.jobs import CNN, MLP, Job, Outcome
from benchmarks.report import figure, remark

# JAX is left out of the CNN job: its convolutions on a CPU are several times slower than PyTorch's.
_PEERS = {"MLP": ("PyTorch", "JAX"), "CNN": ("PyTorch",)}


def run_jobs(quick: bool, peers: bool = True) -> None:
    mlp, cnn = MLP.sized(quick), CNN.sized(quick)
    every_step = (OURS, replace(mlp, frequency=1))
    usual, *_, cutting = alternate([*_entries(mlp, peers), every_step])
    _compare("MLP job", mlp, peers, at_least=4.5)
    _show("MLP job with a cut at every step", cutting)
    figure("  against a cut every 50 steps", median_time(cutting) / median_time(usual), "x time", at_most=2)
    _compare("CNN job", cnn, peers, at_least=4.5)


def run_unpruned(quick: bool, peers: bool = True) -> None:
    for job in (MLP, CNN):
        _compare(f"{job.name} job, unpruned", replace(job.sized(quick), sparsity=0), peers, at_least=2)


def run_avx2(quick: bool, peers: bool = True) -> None:
    widest = hardware.vector_instructions()
    if widest not in ("AVX2", "AVX-512"):
        remark("This processor has no AVX2.")
        return
    if widest == "AVX2":
        remark("This processor has nothing wider than AVX2, so these are the runs of the jobs section.")
    for job in (MLP.sized(quick), CNN.sized(quick)):
        ours, *theirs = alternate(_entries(job, peers)[:2], only_avx2=widest != "AVX2")
        _show(f"{job.name} job, AVX2: {OURS}", ours)
        if theirs:
            _show(f"{job.name} job, AVX2: PyTorch", theirs[0])
            figure(f"{job.name} job, AVX2: speed", median_time(theirs[0]) / median_time(ours), "x", at_least=2.5)


def _entries(job: Job, peers: bool) -> list[tuple[str, Job]]:
    return [(library, job) for library in (OURS, *(_PEERS[job.name] if peers else ()))]


def _compare(label: str, job: Job, peers: bool, *, at_least: float) -> None:
    entries = _entries(job, peers)
    times = {}
    for (library, _), outcomes in zip(entries, alternate(entries), strict=True):
        _show(f"{label}: {library}", outcomes)
        times[library] = median_time(outcomes)
    ours = times.pop(OURS)
    for library, seconds in times.items():
        target = at_least if seconds == min(times.values()) else None
        figure(f"{label}: speed against {library}", seconds / ours, "x", at_least=target)


def _show(label: str, outcomes: list[Outcome]) -> None:
    each = ", ".join(f"{outcome.seconds:.2f}" for outcome in outcomes)
    note = f"runs {each}; accuracy {mean_accuracy(outcomes):.2f}% at sparsity {outcomes[0].sparsity:.1%}"
    figure(label, median_time(outcomes), "s", note=note)
