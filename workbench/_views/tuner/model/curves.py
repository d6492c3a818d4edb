"""The numbers behind the Tuner's charts, as plain arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._graph.store import Doubles
from workbench._runs.experiment import Experiment, Run, record_of, setup_of
from workbench._studies.plan import score_columns
from workbench._studies.statistics import interval
from workbench._training.log import history_columns

_MAX_CUTS_DRAWN = 400
_SMOOTHING = 5


def _smoothed(losses: Doubles) -> Doubles:
    """A trailing mean, so that a cut shows no sooner than it is made and a growing curve's past stays put."""
    if not len(losses):
        return losses
    sums = np.convolve(losses, np.ones(_SMOOTHING))[: len(losses)]
    return np.asarray(sums / np.minimum(np.arange(1, len(losses) + 1), _SMOOTHING))


@dataclasses.dataclass(frozen=True)
class Curves:
    """A run so far. Each curve has two rows, x and y."""

    sparsity_by_step: Doubles
    loss_by_step: Doubles
    history: dict[str, Doubles]
    """The columns of the run's history, each with a value for each superbatch."""
    layers: dict[str, float]
    """Each layer's sparsity."""

    @classmethod
    def of(cls, run: Run) -> "Curves":
        record = record_of(run)
        trace = run.trace
        return cls(
            np.array([trace["step"], trace["sparsity"]], dtype=float),
            np.array([trace["step"], _smoothed(trace["loss"].to_numpy())], dtype=float),
            history_columns(record.setup, record.log),
            {name: 1 - count / record.setup.layer_sizes[name] for name, count in record.alive.items()},
        )


@dataclasses.dataclass(frozen=True)
class Repeats:
    """A run's 95% intervals of the mean over several seeds. They are lists, so that they can be saved as JSON."""

    seeds: int
    val_loss: list[float]  # mean, low, high
    val_accuracy: list[float] | None
    loss_band: list[list[float]]  # rows: step, low, high
    val_loss_band: list[list[float]]  # rows: sparsity, low, high
    other_bands: dict[str, list[list[float]]]  # the same for each other score

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Repeats":
        traces = [run.trace for run in runs]
        histories = [run.history for run in runs]
        steps = traces[0]["step"].to_numpy(float)
        losses = np.array([np.interp(steps, trace["step"], _smoothed(trace["loss"].to_numpy())) for trace in traces])
        val_losses = np.array([history["val_loss"] for history in histories])
        sparsities = np.mean([history["sparsity"] for history in histories], axis=0)
        accuracies = np.array([history["val_accuracy"].iloc[-1] for history in histories])
        names = score_columns([runs[0].experiment])[1:]
        others = {name: np.array([history[name] for history in histories]) for name in names}
        return cls(
            len(runs),
            [float(bound) for bound in interval(val_losses[:, -1])],
            None if np.isnan(accuracies).any() else [float(bound) for bound in interval(accuracies)],
            _band(steps, losses),
            _band(sparsities, val_losses),
            {name: _band(sparsities, values) for name, values in others.items() if np.isfinite(values).all()},
        )

    def band(self, score: str) -> Doubles | None:
        """A score's interval along the run, as rows of sparsity, low and high."""
        if score == "val_accuracy" and score not in self.other_bands and self.val_accuracy:
            return np.array([[self.val_loss_band[0][-1], *self.val_accuracy[1:]]]).T
        rows = self.val_loss_band if score == "val_loss" else self.other_bands.get(score)
        return None if rows is None else np.array(rows)

    @classmethod
    def from_json(cls, saved: Any) -> "Repeats":
        """Read what `dataclasses.asdict` made of one. Anything else raises KeyError, TypeError or ValueError."""

        def numbers(values: Any, shape: tuple[int, ...] = (3, -1)) -> Any:
            return np.array(values, dtype=float).reshape(shape).tolist()

        accuracy = None if saved["val_accuracy"] is None else numbers(saved["val_accuracy"], (3,))
        bands = numbers(saved["loss_band"]), numbers(saved["val_loss_band"])
        others = {name: numbers(band) for name, band in dict(saved["other_bands"]).items()}
        return cls(int(saved["seeds"]), numbers(saved["val_loss"], (3,)), accuracy, *bands, others)


def _band(x: Doubles, values_by_seed: Doubles) -> list[list[float]]:
    _, low, high = np.array([interval(column) for column in values_by_seed.T]).T
    return [x.tolist(), low.tolist(), high.tolist()]


@dataclasses.dataclass(frozen=True)
class SchedulePreview:
    """The sparsity that an experiment will reach at each step, and the warnings of its preview."""

    sparsity_by_step: Doubles
    warnings: list[str]
    final_sparsity: float

    @classmethod
    def of(cls, experiment: Experiment) -> "SchedulePreview":
        preview = experiment.preview()
        cuts = np.array([preview.cuts["step"], preview.cuts["sparsity"]], dtype=float)
        if cuts.shape[1] > _MAX_CUTS_DRAWN:
            cuts = cuts[:, np.linspace(0, cuts.shape[1] - 1, _MAX_CUTS_DRAWN).round().astype(int)]
        # A staircase: the masks hold between cuts.
        steps = np.concatenate([[0], np.repeat(cuts[0], 2), [experiment.total_steps]])
        alive_at_start = [np.count_nonzero(mask) for mask in setup_of(experiment).backend.start_masks().values()]
        start_sparsity = setup_of(experiment).sparsity(np.array([alive_at_start]))
        levels = np.repeat(np.concatenate([start_sparsity, cuts[1]]), 2)
        return cls(np.array([steps, levels]), list(preview.warnings), preview.final_sparsity)
