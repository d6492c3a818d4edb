"""What class weights, a teacher and metrics cost on the MLP job, and what a teacher gains."""

import statistics
import time
from dataclasses import replace

import workbench as wb
from benchmarks.jobs import MLP, job_data
from benchmarks.report import figure
from benchmarks.timing import in_own_process


def _options(name: str, teacher: wb.Network) -> dict:
    return {
        "plain": {},
        "class weights and smoothing": {"loss": wb.Loss(class_weight="balanced", label_smoothing=0.1)},
        "a teacher": {"loss": wb.Loss(teacher=teacher)},
        "balanced accuracy and ROC AUC": {"metrics": ["balanced_accuracy", "roc_auc"]},
    }[name]


def _seconds(name: str, teacher: wb.Network, quick: bool) -> float:
    """The warm-up makes the teacher's pass."""
    job, options = MLP.sized(quick), _options(name, teacher)
    job.warm_up().experiment().replace(**options).run(progress=False)
    start = time.perf_counter()
    job.experiment().replace(**options).run(progress=False)
    return time.perf_counter() - start


def _dense(quick: bool, seed: int) -> wb.Run:
    return replace(MLP.sized(quick), sparsity=0).experiment(seed=seed).run(progress=False)


def run_costs(quick: bool) -> None:
    teacher = _dense(quick, 0).network
    targets = {"class weights and smoothing": 1.05, "a teacher": 1.15, "balanced accuracy and ROC AUC": None}
    names = ["plain", *targets]
    rounds = [{it: in_own_process(_seconds, it, teacher, quick) for it in names} for _ in range(1 if quick else 9)]
    for name, target in targets.items():
        ratios = [times[name] / times["plain"] for times in rounds]
        note = f"rounds from {min(ratios):.2f} to {max(ratios):.2f}"
        figure(f"MLP job with {name}", statistics.median(ratios), "x time", at_most=target, note=note)
    start = time.perf_counter()
    teacher.predict(job_data(quick).train[0])
    seconds = time.perf_counter() - start
    figure("the teacher's one pass, as a share of the job", seconds / statistics.median(it["plain"] for it in rounds))


def run_distillation(quick: bool) -> None:
    dense = [_dense(quick, seed) for seed in range(1 if quick else 5)]
    figure("dense teacher", 100 * statistics.mean(it.history["val_accuracy"].iloc[-1] for it in dense), "%")
    for sparsity in (0.95, 0.99):
        job, accuracies = replace(MLP.sized(quick), sparsity=sparsity), []
        for seed, teacher in enumerate(dense):
            runs = [job.experiment(seed=seed).replace(loss=wb.Loss(teacher=it)) for it in (None, teacher.network)]
            accuracies.append([100 * it.run(progress=False).history["val_accuracy"].iloc[-1] for it in runs])
        gains = [taught - alone for alone, taught in accuracies]
        alone, taught = map(statistics.mean, zip(*accuracies, strict=True))
        note = f"{alone:.2f}% to {taught:.2f}%; seeds from {min(gains):+.2f} to {max(gains):+.2f}"
        figure(f"gain from the dense teacher at {sparsity:.0%}", statistics.mean(gains), "points", note=note)
