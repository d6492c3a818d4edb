"""`Shrunk`, through which the user reads what `shrink` has found."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, NamedTuple

from workbench._device.budget import cost_types
from workbench._extras import pd
from workbench._network.network import Network
from workbench._network.quantized import QuantizedNetwork
from workbench._runs.experiment import Experiment
from workbench._studies.holdout import on_test
from workbench._studies.plan import score_columns
from workbench._studies.shrink import verdict
from workbench._studies.shrink.findings import ShrinkResults
from workbench._studies.study import Handle, Study, study_of
from workbench._studies.sweep import Sweep
from workbench._training.optimizers import top_rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Shrunk(Handle):
    """The best model that `shrink` has found within a budget. You can read it while the search goes on.

    Printed, it gives a table of the original, the best model and its rival of the other kind, dense or pruned. Their
    scores are measured in integers, on samples that had no part in any choice, and the original's is the mean of two
    runs. Then it says whether pruning paid, and gives any warnings, with those of quantizing the winner.
    """

    def __init__(self, results: ShrinkResults, study: Study) -> None:
        super().__init__(study)
        self._results = results

    @property
    def best(self) -> Experiment | None:
        """The best `Experiment` that fits, pruned or dense, or None while there is none.

        It has the starting model, the steps and the seed of its best run. So `best.run()` gives `network` again, as it
        was before compaction.
        """
        return self._results.experiment("best")

    @property
    def narrow(self) -> Experiment | None:
        """The best dense `Experiment` that fits, in the same form as `best`, or None while there is none."""
        return self._results.experiment("narrow")

    @property
    def network(self) -> Network | None:
        """The compacted `Network` with the best validation score among the runs of `best` that fit, or None.

        It remembers its target, its kernels and its bits. Each access gives a new copy.
        """
        best = self._results.winner("best")
        return None if best is None or best.best is None else best.best.floats.copy()

    @property
    def quantized(self) -> QuantizedNetwork | None:
        """`network` in integers, as it was scored, or None. It equals `network.quantize(data)`.

        Its `to_c` and `to_library` write the C that fits the budget.
        """
        best = self._results.winner("best")
        return None if best is None or best.best is None else copy.deepcopy(best.best.integers)

    @property
    def confirmation(self) -> Sweep | None:
        """A `Sweep` of "original", "narrow" and "best" on the fresh seeds, or None until the finalists have trained.

        Its `val_` and `test_` scores are measured in integers. The original has only the first two seeds.
        """
        confirmation = self._results.confirmation
        return None if confirmation is None else confirmation.sweep

    @property
    def table(self) -> pd.DataFrame:
        """A table with a row for each trial, and for each corrected form of one. It has these columns:

        - `trial` is its number.
        - `status` is "stopped early" if it had only its short run, "finished" if it trained in full, or "failed".
        - `pattern` is "dense", "unstructured" or "channel", and `widths` are the widths that it starts from.
        - `teacher` says whether the original was its teacher, and `lr` is its highest learning rate.
        - `runs` is 2 if it had both a short and a full run, and otherwise 1.
        - `sparsity` and the `val_` scores are those of its last run. A short run is scored in floats, and a full one in
          integers.
        - `flash_bytes`, `ram_bytes`, `milliseconds` if the target has a clock rate, `cycles`, `instructions` and
          `multiplies` are the costs of its last run.
        - `bits` has the bits of each layer's weights, and `prefer` says which kernels it uses.
        - `fits` says whether it is within the budget.
        """
        results = self._results
        scores = ["sparsity", *score_columns(results.bases)]
        costs = cost_types(results.target)
        short = {trial.number for trial in list(results.trials)}
        layers = [node.name for node in results.graph.weighted]
        rows = [
            {
                "trial": trial.number,
                "status": ("stopped early" if trial.is_short else "finished") if trial.metrics else "failed",
                "pattern": trial.candidate.pattern,
                "widths": "-".join(map(str, trial.candidate.design.widths)),
                "teacher": trial.candidate.has_teacher,
                "lr": top_rate((trial.variant.optimizer or results.bases[0].optimizer).lr),
                "runs": 1 + (not trial.is_short and trial.number in short),
                **{name: trial.metrics.get(name, math.nan) for name in scores},
                **{name: trial.metrics.get(name) for name in costs},
                "bits": "-".join("4" if name in trial.candidate.build.four_bit else "8" for name in layers),
                "prefer": trial.candidate.build.target.prefer,
                "fits": trial.fits,
            }
            for trial in results.ended_trials()
        ]
        first = ["trial", "status", "pattern", "widths", "teacher", "lr", "runs"]
        columns = [*first, *scores, *costs, "bits", "prefer", "fits"]
        return pd.DataFrame(rows, columns=columns).astype(costs | {"fits": "bool"})

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Plot each trial's validation score against the cost that is nearest to its limit, with the limit as a line.

        Args:
            ax: The matplotlib `Axes` to draw in. With None, a new figure is made.

        Returns:
            The matplotlib figure.

        Raises:
            TypeError: If `ax` is not an `Axes`.
        """
        from workbench._views.shrink_figure import plot_shrink

        results = self._results
        winners = {label: trial for label in ("best", "narrow") if (trial := results.winner(label)) is not None}
        usage = winners["best"].metrics if "best" in winners else results.original_usage
        cost = max(results.limits, key=lambda name: usage[name] / results.limits[name])
        original = None if results.confirmation is None else results.confirmation.mean("original", results.metric)
        numbers = {label: trial.number for label, trial in winners.items()}
        return plot_shrink(
            self.table, results.metric, cost, results.limits[cost], results.target, numbers, original, ax
        )

    def _headline(self) -> str:
        results = self._results
        ended = sum(trial.outcome is not None for trial in list(results.trials or results.finalists))
        return f"Shrink, {self._study.status}: {ended} of {results.planned_trials} trials"

    def _verdict(self) -> str:
        return verdict.verdict_with_table(self._results)


class Winner(NamedTuple):
    """A network that `shrink` found, with the scores in its verdict. They are named as in a run's history."""

    experiment: Experiment
    scores: dict[str, float]
    original: dict[str, float]
    """The original's mean scores on the same samples; empty if the search was stopped.

    If the original fits, the winner is the original, and these are its own scores.
    """
    samples: str


def results_of(found: Shrunk) -> ShrinkResults:
    return found._results  # noqa: SLF001


def conclusion_in_prose(found: Shrunk) -> str:
    """The verdict without its table, and then the warnings."""
    return study_of(found).with_messages(verdict.verdict_in_prose(results_of(found)))


def winners_of(found: Shrunk) -> dict[str, Winner]:
    """The winners "narrow" and "best", where they exist."""
    results = results_of(found)
    columns = score_columns(results.bases)
    original = {}
    if (confirmation := results.completed_confirmation) is not None:
        means = {column: confirmation.mean("original", on_test(column)) for column in columns}
        original = {column: mean for column, mean in means.items() if mean is not None}
    winners = {}
    for label in ("narrow", "best"):
        trial = results.winner(label)
        experiment = results.experiment(label)
        if trial is not None and trial.best is not None and experiment is not None:
            scores = {column: trial.best.outcome.metrics[on_test(column)] for column in columns}
            winners[label] = Winner(
                experiment, scores, scores if results.original_fits else original, results.test_samples
            )
    return winners
