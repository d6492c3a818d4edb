"""How quality falls with sparsity: one schedule, scaled to several final sparsities."""

import os
from collections.abc import Iterable
from typing import Any

from workbench._checks import fraction
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import scaled
from workbench._studies.plan import checked_experiment
from workbench._studies.progress import Progress
from workbench._studies.sweep import Sweep, sweep
from workbench._training.experiment import Experiment


def frontier(
    experiment: Experiment,
    sparsities: Iterable[float],
    *,
    seeds: int | Iterable[int] = 3,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Sweep:
    """Sweep the experiment's schedule, scaled to each final sparsity, against the dense baseline.

    The labels are "dense", "90%", "99.5%" and so on. The options are those of `sweep`.
    """
    pruning = checked_experiment(experiment).pruning
    if pruning is None:
        raise ValueError("experiment.pruning (None) must be a Pruning: the frontier scales its schedule")
    if isinstance(sparsities, str) or not isinstance(sparsities, Iterable):
        raise TypeError(f"sparsities ({sparsities!r}) must be a list of fractions, such as [0.9, 0.95, 0.99]")
    levels = [fraction("each of sparsities", sparsity) for sparsity in sparsities]
    if not any(levels):
        raise ValueError(f"sparsities ({levels}) must hold at least one sparsity above 0")
    variants: dict[str, Pruning | None] = {"dense": None}
    for level in filter(None, levels):
        # Seven digits drop the noise of a float32 0.9, or of an np.arange.
        level = float(f"{level:.7g}")
        variants[f"{100 * level:.7g}%"] = pruning.replace(schedule=scaled(pruning.schedule, level))
    return sweep(
        experiment,
        variants,
        seeds=seeds,
        executor=executor,
        directory=directory,
        progress=progress,
        background=background,
    )
