"""PyTorch modules in the workbench, and its pruner in a PyTorch loop."""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from benchmarks.contest import alternate, mean_accuracy, median_time
from benchmarks.jobs import BATCH_SIZE, CNN, MLP, Job, Outcome
from benchmarks.peers.torch_models import Flatten, torch_model
from benchmarks.report import figure
from benchmarks.timing import in_own_process


def _module(job: Job) -> nn.Module:
    """The peer's, but with the stock flatten that a user would write."""
    layers = torch_model(job.model.layers, (28, 28, 1))
    return nn.Sequential(*(nn.Flatten() if isinstance(layer, Flatten) else layer for layer in layers))


def train(job: Job, data: wb.Dataset, seed: int) -> Outcome:
    for sized in (job.warm_up(), job):
        start = time.perf_counter()
        torch.manual_seed(seed)
        run = sized.experiment(data, seed).replace(model=wb.interop.TorchModel(_module(job))).run(progress=False)
    seconds, last = time.perf_counter() - start, run.history.iloc[-1]
    return Outcome(seconds, last["val_accuracy"], last["sparsity"])


def run_jobs(quick: bool) -> None:
    for job in (MLP.sized(quick), CNN.sized(quick)):
        ours, theirs = alternate([("TorchModel", job), ("PyTorch", job)])
        for label, outcomes in (("as a TorchModel", ours), ("by hand", theirs)):
            each = ", ".join(f"{outcome.seconds:.1f}" for outcome in outcomes)
            note = f"runs {each}; accuracy {mean_accuracy(outcomes):.2f}%"
            figure(f"{job.name} job {label}", median_time(outcomes), "s", note=note)
        figure(f"{job.name} job: against by hand", median_time(ours) / median_time(theirs), "x time", at_most=1.1)


def _step_share(steps: int) -> float:
    module = _module(CNN).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    pruner = wb.interop.TorchPruner(module, wb.Pruning(wb.OneShot(0, 0.9), allocation="uniform"))
    x, y = torch.rand(BATCH_SIZE, 28, 28, 1).movedim(-1, 1), torch.arange(BATCH_SIZE) % 10
    training, pruning = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(module(x), y).backward()
        optimizer.step()
        middle = time.perf_counter()
        pruner.step()
        training.append(middle - start)
        pruning.append(time.perf_counter() - middle)
    return statistics.median(pruning) / statistics.median(training)


def _peak_bytes() -> int:
    if sys.platform == "linux":  # Its getrusage would count the parent process's peak too.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _large(width: int, depth: int, prunes: bool) -> tuple[float, int, int]:
    """The longest `step()` of four, three of which cut; and the process's peak memory before the model and after."""
    torch.optim.AdamW(nn.Linear(1, 1).parameters())  # The first imports much.
    before = _peak_bytes()
    module = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    optimizer, longest = torch.optim.AdamW(module.parameters(), fused=True), 0.0
    pruner = wb.interop.TorchPruner(module, wb.Pruning(wb.Linear(1, 4, 0.9, frequency=1))) if prunes else None
    for _ in range(4):
        optimizer.zero_grad()
        module(torch.rand(16, width)).square().mean().backward()
        optimizer.step()
        start = time.perf_counter()
        if pruner:
            pruner.step()
        longest = max(longest, time.perf_counter() - start)
    return longest, before, _peak_bytes()


def run_pruner(quick: bool) -> None:
    share = in_own_process(_step_share, 3 if quick else 200)
    figure("step() between cuts, added to a step of the CNN job", 100 * share, "%", at_most=5)
    for width, depth in [(100, 2)] if quick else [(2048, 6), (5000, 1)]:
        label = f"{depth * width**2 / 1e6:.0f} million weights in {depth} of {width} x {width}"
        (_, base, dense), (seconds, _, pruned) = (in_own_process(_large, width, depth, it) for it in (False, True))
        figure(f"{label}: a global cut", seconds, "s", at_most=1.5)
        note = f"{(pruned - base) / max(1, dense - base):.2f} without the {base / 1e6:.0f} MB of the libraries"
        figure("  peak memory, against dense training", pruned / dense, "x", at_most=1.5, note=note)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(12, 32)
        self.places = nn.Parameter(torch.zeros(25, 32))
        block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(block, 2)
        self.head = nn.Linear(32, 9)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embed(x) + self.places).mean(1))


class BidirectionalLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(12, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 9)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0].mean(1))


def vowel_accuracies(kind: type[nn.Module], seed: int, passes: int = 30) -> tuple[float, float]:
    """Dense, and at 80% with the default criterion and allocation."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = wb.interop.TorchModel(kind(), channels_first=False)
    options = {"steps": wb.Steps(passes, batch_size=32), "optimizer": wb.optim.AdamW(wb.optim.Cosine(0.01))}
    dense = wb.Experiment(model, wb.datasets.japanese_vowels(), seed=seed, **options).run(progress=False)
    pruned = dense.branch(wb.Pruning(wb.Cubic(passes, 5 * passes, 0.8, frequency=5)), progress=False)
    return tuple(100 * run.history["val_accuracy"].iloc[-1] for run in (dense, pruned))


def run_sequences(quick: bool) -> None:
    for kind in (Transformer, BidirectionalLSTM):
        pairs = [vowel_accuracies(kind, seed, 1 if quick else 30) for seed in range(1 if quick else 5)]
        dense, pruned = map(statistics.mean, zip(*pairs, strict=True))
        note = f"{dense:.2f}% dense, {pruned:.2f}% pruned; at worst {max(a - b for a, b in pairs):.2f} in one seed"
        figure(f"{kind.__name__}: accuracy lost at 80%", dense - pruned, "points", at_most=2, note=note)
