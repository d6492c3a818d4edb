"""Which layers can take pruning: each is cut alone, and the model is scored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._checks import fraction
from workbench._data.dataset import Dataset
from workbench._extras import pd
from workbench._graph.channels import trace_channels
from workbench._graph.store import Bools, Buffer, Doubles, Params
from workbench._network.metrics import MetricsLike, is_share
from workbench._network.network import Network
from workbench._notices import warn
from workbench._pruning.policy import Edit
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.schedules import OneShot
from workbench._studies.progress import Progress, Tally
from workbench._studies.statistics import as_loss, score_name
from workbench._studies.wording import gap_text, score_text, score_title
from workbench._training.backends.graph import GraphBackend
from workbench._training.evaluation import score_validation
from workbench._training.frozen_session import FrozenSession, checked_model, setup_on
from workbench._training.setup import Setup
from workbench._training.torch_model import TorchModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BATCH_SIZE = 64
_DENSITIES = np.geomspace(1, 1e-4, 400)


class Sensitivity:
    """How much each layer suffers from pruning. `sensitivity` returns it.

    Printed or plotted, it shows the change in one score. That is the metric if one was given, and otherwise the
    accuracy, or for a regression the loss.

    Attributes:
        table: A table with a row for each cut. It has the `layer` and its `sparsity`, and the model's `val_loss`,
            `val_accuracy` and any `val_NAME` of the metric when only that layer is cut.
    """

    def __init__(
        self, table: pd.DataFrame, unpruned: dict[str, float], score: str, sizes: dict[str, int], pattern: object
    ) -> None:
        self.table = table
        self._unpruned = unpruned
        self._score = score
        self._sizes = sizes
        self._pattern = pattern

    def _changes(self, column: str) -> pd.DataFrame:
        """The change in a score, with a row for each layer and a column for each sparsity."""
        values: pd.DataFrame = self.table.pivot(index="layer", columns="sparsity", values=column)
        return values.reindex(self.table["layer"].unique()).sub(self._unpruned[column])

    def __repr__(self) -> str:
        title, cells = self._texts()
        return f"{title}, with one layer cut:\n{cells.to_string()}"

    def _texts(self) -> tuple[str, pd.DataFrame]:
        """A title, and the changes in the score as they are printed and plotted."""
        score = self._score
        unit = " in points" * is_share(score_name(score))
        changes = self._changes(score).rename(columns=lambda sparsity: f"{100 * sparsity:g}%")
        cells = changes.map(lambda change: gap_text(score, change).removesuffix(" points"))
        return f"Change in {score_title(score)}{unit}, from {score_text(score, self._unpruned[score])}", cells

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Plot the change in the score as a grid, with a row for each layer. A darker cell means more harm.

        Args:
            ax: The matplotlib `Axes` to draw in. With None, a new figure is made.

        Returns:
            The matplotlib figure.

        Raises:
            TypeError: If `ax` is not an `Axes`.
        """
        from workbench._views.sensitivity_figure import plot_sensitivity

        harms = as_loss(self._score, self._changes(self._score).to_numpy(float))
        return plot_sensitivity(*self._texts(), harms, self._unpruned[self._score], self._sizes, ax)

    def allocation(self, sparsity: float) -> dict[str, float]:
        """Choose a density for each layer, so that an overall sparsity does the least harm.

        It takes weights from the layers where each one costs least, and supposes that the harms of the layers add up.
        Harm is the worsening of the metric. If that is the accuracy, or none was given, harm is the rise in the
        validation loss.

        Args:
            sparsity: The share of all the weights that you will prune, from 0 to 1.

        Returns:
            A dict from layer names to densities, for the `allocation` of `Pruning` or `prune`.

        Raises:
            ValueError: If `sparsity` is out of its range, the score is undefined for some cut, or the pattern is an
                `NM`, which takes every layer to the same density.
        """
        sparsity = fraction("sparsity", sparsity)
        if isinstance(self._pattern, NM):
            raise ValueError(
                f"pattern ({self._pattern!r}) takes every layer to the same density, and so has no allocation"
            )
        column = "val_loss" if self._score == "val_accuracy" else self._score
        harms = as_loss(column, self._changes(column))
        if harms.isna().to_numpy().any():
            raise ValueError(f"{column} is not defined for every cut, so no allocation follows from it")
        sizes = np.array([self._sizes[name] for name in harms.index])
        wanted = (1 - sparsity) * sizes.sum()
        densities = _least_harm(1 - harms.columns.to_numpy(float), harms.to_numpy(float), sizes, wanted)
        return dict(zip(harms.index, densities.tolist(), strict=True))


def _log_odds_of_pruning(densities: Doubles) -> Doubles:
    return np.asarray(np.log(np.maximum(1 - densities, 1e-9) / np.maximum(densities, 1e-9)))


def _least_harm(tried: Doubles, harms: Doubles, sizes: Any, wanted: float) -> Doubles:
    """The densities that keep `wanted` weights with the least harm. `tried` are the densities measured, falling."""
    floor = 1e-3 * max(harms.max(), 1e-12)
    odds = _log_odds_of_pruning(_DENSITIES)
    tried_odds = _log_odds_of_pruning(tried)
    marginal_harms = []
    for measured, size in zip(np.maximum.accumulate(np.maximum(harms, 0), axis=1) + floor, sizes, strict=True):
        # Outside the sparsities tried, harm goes with the odds of a weight being pruned.
        inside = np.clip(odds, tried_odds[0], tried_odds[-1])
        curve = np.exp(np.interp(odds, tried_odds, np.log(measured)) + odds - inside)
        marginal_harms.append(np.maximum.accumulate(np.diff(curve) / (-size * np.diff(_DENSITIES))))
    order = np.argsort(np.ravel(marginal_harms), kind="stable")
    savings = np.outer(sizes, -np.diff(_DENSITIES)).ravel()[order]
    layers = order // (len(_DENSITIES) - 1)
    taken = np.clip(sizes.sum() - wanted - (savings.cumsum() - savings), 0, savings)
    return np.asarray(1 - np.bincount(layers, taken, len(sizes)) / sizes)


def _without_channels(setup: Setup, params: Params, name: str, sparsity: float) -> dict[str, Bools] | None:
    """Masks by which nothing reads that share of the layer's channels, or those tied to them. None if all must stay."""
    graph = setup.backend.channel_graph
    assert graph is not None
    if name not in (node.name for node in graph.weighted):
        return None
    channels = trace_channels(graph)
    weights = params[name][Buffer.WEIGHTS]
    outputs = channels.outputs[name]
    units = np.unique(outputs[~channels.fixed[outputs]])
    if not len(units):
        return None
    strengths = np.bincount(outputs, np.abs(weights).reshape(len(weights), -1).mean(axis=1))[units]
    removed = np.zeros(len(channels.fixed), bool)
    count = min(round(sparsity * len(units)), len(units) - 1)
    removed[units[np.argsort(strengths, kind="stable")[:count]]] = True
    readers = ((node.name, channels.columns(node)) for node in graph.weighted if node.name in setup.layer_sizes)
    return {
        reader: params[reader][Buffer.MASK] & ~removed[columns] for reader, columns in readers if columns is not None
    }


def _masks(setup: Setup, params: Params, name: str, sparsity: float) -> Mapping[str, Bools] | None:
    assert setup.pruning is not None
    if setup.pruning.pattern == "channel":
        return _without_channels(setup, params, name, sparsity)
    alone = setup.pruning.replace(schedule=OneShot(0, sparsity))
    graph = setup.backend.graph if isinstance(setup.backend, GraphBackend) else None
    pruner = Pruner(alone, graph, {name: params[name][Buffer.MASK]}, total_steps=1, seed=0)
    return pruner.edit(FrozenSession(setup, params), 0, np.empty(0, np.int64)).masks


def _checked_sparsities(sparsities: object, pattern: object) -> list[float]:
    if isinstance(sparsities, str) or not isinstance(sparsities, Iterable):
        raise TypeError(f"sparsities ({sparsities!r}) must be a list of fractions, such as [0.5, 0.9]")
    highest = 1 - pattern.keep / pattern.of if isinstance(pattern, NM) else 1.0
    levels = sorted({min(fraction("each of sparsities", level), highest) for level in sparsities})
    if not any(levels):
        raise ValueError(f"sparsities ({levels}) must hold at least one sparsity above 0")
    return levels


def sensitivity(
    network: Network | TorchModel,
    data: Dataset,
    *,
    sparsities: Iterable[float] = (0.5, 0.7, 0.8, 0.9, 0.95),
    pattern: str | Block | NM = "unstructured",
    metric: MetricsLike | None = None,
    progress: Progress = True,
) -> Sensitivity:
    """Find out which layers lose the least when they are pruned.

    It cuts one layer at a time by magnitude, with no repair and no training, and scores the model after each cut.

    Args:
        network: The trained `Network` or `TorchModel`. It is not changed.
        data: The `Dataset`, whose validation samples are scored.
        sparsities: The sparsities to try on each layer. For the pattern "channel", each is a share of the layer's
            channels. For an `NM`, none goes beyond the pattern's own sparsity.
        pattern: The groups in which weights go, as for `Pruning`. With "channel", layers whose outputs must stay are
            left out.
        metric: "loss", "accuracy", or one metric as an `Experiment` takes it. None means the accuracy, or for a
            regression the loss.
        progress: True for the default display, False for none, or a function that gets a `StudyReport` after each cut.

    Returns:
        A `Sensitivity`, which has a table, a plot and an allocation.

    Raises:
        TypeError: If `network`, `data` or `sparsities` has the wrong type.
        ValueError: If no sparsity is above 0, one is out of its range, the metric does not suit the task, or the
            pattern is "channel" and the model has no channel to remove.
    """
    metric = metric.removeprefix("val_") if isinstance(metric, str) else metric
    built_in = metric if metric in ("loss", "accuracy") else None
    setup = setup_on(checked_model(network), data, _BATCH_SIZE, metrics=() if built_in else metric or ())
    if len(setup.metrics) > 1 or (built_in == "accuracy" and data.classes is None):
        raise ValueError(f"metric ({metric!r:.60}) must be one metric that suits the task, {setup.spec.task}")
    setup = replace(setup, pruning=Pruning(OneShot(0, 0.5), pattern=pattern))
    params = setup.backend.initial_state().params
    levels = _checked_sparsities(sparsities, pattern)
    layers = [name for name in setup.layer_sizes if pattern != "channel" or _masks(setup, params, name, 0) is not None]
    if not layers:
        raise ValueError("pattern ('channel') finds no neuron or filter to remove in this model")
    warnings = dict[str, None]()

    def scores(params: Params) -> dict[str, float]:
        values, messages = score_validation(setup, params)
        warnings.update(dict.fromkeys(messages))
        return {f"val_{name}": value for name, value in values.items()}

    tally = Tally(len(layers) * len(levels), progress)
    rows = []
    status = "stopped"
    tally.show("Sensitivity", stop=None)
    try:
        unpruned = scores(params)
        for name in layers:
            for level in levels:
                cut = setup.edited(params, Edit(_masks(setup, params, name, level) or {}))
                rows.append({"layer": name, "sparsity": level, **scores(cut)})
                tally.count()
        status = "finished"
    finally:
        tally.close(status, str)
    for message in warnings:
        warn(message)
    score = next(iter(setup.metrics), built_in or ("loss" if data.classes is None else "accuracy"))
    return Sensitivity(pd.DataFrame(rows), unpruned, f"val_{score}", setup.layer_sizes, pattern)
