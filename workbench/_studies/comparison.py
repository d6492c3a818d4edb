"""What pruning or quantizing changed: networks side by side on the same samples."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import prefix_errors
from workbench._data.targets import checked_labels, regression_targets
from workbench._data.task_spec import TaskSpec
from workbench._device.budget import live_counts
from workbench._extras import pd
from workbench._network.metrics import MetricsLike, checked_metrics, recalls
from workbench._network.network import Network
from workbench._network.predicting import evaluate_network, graph_of, spec_of_network
from workbench._network.predictions import Predictions
from workbench._network.quantized import QuantizedNetwork
from workbench._notices import counted, distinct_percentages, free_name, warn
from workbench._studies.wording import score_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

Networks = Mapping[Any, Network | QuantizedNetwork]


class Comparison:
    """Several networks side by side on the same samples. `compare` returns it.

    Printed, it shows the table, how many answers each network changes, and the class whose recall falls most. A
    regression has no classes, so its `by_class` and `changed` have no rows.

    Attributes:
        table: A table with a row for each network. It has the `loss`, the `accuracy` and the metrics, the number of
            weights that are `alive`, and their `multiplies` for one sample.
        by_class: A table of recalls, with a row for each class and a column for each network. Recall is the share of a
            class's samples that the network finds.
        changed: A table of the samples that some network labels differently from the first network. It has the true
            label `y`, and each network's label. Its index is that of `x` if that is a DataFrame, and otherwise the
            positions of the samples.
    """

    def __init__(
        self, rows: dict[Any, dict[str, float]], predictions: dict[Any, Predictions], y: Any, index: Any
    ) -> None:
        self._predictions = predictions
        self._spec = next(iter(predictions.values())).spec
        self._targets = (
            regression_targets(self._spec.in_order(y), "y") if self._spec.classes is None else self._spec.encode(y)
        )
        labels = pd.Index(list(rows), name="label", tupleize_cols=False)
        self.table = pd.DataFrame(list(rows.values()), index=labels)
        classes = pd.Index(() if self._spec.classes is None else self._spec.classes, name="class")
        class_recalls = [recalls(self._targets, each) if len(classes) else () for each in predictions.values()]
        self.by_class = pd.DataFrame(np.transpose(class_recalls), index=classes, columns=labels)
        self._differs = {label: self._differences(each) for label, each in predictions.items()}
        changed_rows = np.flatnonzero(np.any(list(self._differs.values()), axis=0))
        columns = {free_name("y", predictions.__contains__): self._targets}
        columns |= {label: each.predicted if len(classes) else each.outputs for label, each in predictions.items()}
        self.changed = pd.DataFrame({name: self._class_names(column[changed_rows]) for name, column in columns.items()})
        self.changed.index = pd.Index(changed_rows, name="sample") if index is None else index[changed_rows]

    def _differences(self, predictions: Predictions) -> NDArray[np.bool_]:
        """Which samples a network labels otherwise than the first network does."""
        if self._spec.classes is None:
            return np.zeros(len(self._targets), bool)
        differs = predictions.predicted != next(iter(self._predictions.values())).predicted
        return np.asarray(differs.reshape(len(differs), -1).any(axis=1))

    def _class_names(self, targets: NDArray[Any]) -> Any:
        """The classes of encoded targets. A multi-label sample gets a tuple of its labels."""
        classes = self._spec.classes
        if classes is None or self._spec.is_multilabel:
            return pd.Series([tuple(np.asarray(classes)[marks].tolist()) for marks in targets], dtype=object)
        return classes[targets]

    def plot(self, *, figure: FigureBase | None = None) -> Figure:
        """Plot the recall of each class, and how many samples each network gains and loses against the first.

        Of more than 20 classes, it shows the 20 whose recall falls most. For a regression it plots the errors of up to
        1,000 samples against their true values, for the first six targets.

        Args:
            figure: The matplotlib `Figure` or `SubFigure` to draw in. With None, a new figure is made.

        Returns:
            The matplotlib figure.

        Raises:
            TypeError: If `figure` is not a figure. This plot has several panels, so it takes no `Axes`.
        """
        from workbench._views.comparison_figure import plot_classes, plot_errors

        if self._spec.classes is None:
            return plot_errors(
                self._targets,
                {label: each.outputs for label, each in self._predictions.items()},
                self._spec,
                figure,
            )
        is_right = {
            label: (each.predicted == self._targets).reshape(len(self._targets), -1).all(axis=1)
            for label, each in self._predictions.items()
        }
        is_multilabel = self._spec.is_multilabel
        counts = (
            self._targets.sum(axis=0) if is_multilabel else np.bincount(self._targets, minlength=len(self.by_class))
        )
        return plot_classes(self.by_class, counts, is_right, figure)

    def __repr__(self) -> str:
        _, *others = self._predictions
        table = self.table.dropna(axis="columns", how="all")
        formats: list[Callable[[Any], str]] = [
            "{:,}".format if name in ("alive", "multiplies") else partial(score_text, name, digits=4)
            for name in map(str, table.columns)
        ]
        lines = [table.to_string(formatters=formats, col_space=9)]
        for position, label in enumerate(others if len(self.by_class) else (), 1):
            line = f"{label!r} changes {self._differs[label].sum():,} of {counted(len(self._targets), 'answer')}"
            before, after = (self.by_class.iloc[:, column].to_numpy() for column in (0, position))
            worst = int(np.nan_to_num(before - after).argmax())
            if after[worst] < before[worst]:
                name = self.by_class.index.tolist()[worst]
                old, new = distinct_percentages(before[worst], after[worst], 1)
                line += f"; recall falls most for {name!r}, from {old} to {new}"
            lines.append(f"{line}.")
        return "\n".join(lines)


def compare(networks: Networks, x: Any, y: Any, *, metrics: MetricsLike = ()) -> Comparison:
    """Show what pruning or quantizing has changed, by running several networks on the same samples.

    Pruning often keeps the average score and loses a rare class, and the result's `by_class` shows that. A network that
    has no classes, such as an imported one, is taken to have those of the others.

    Args:
        networks: A dict from labels to networks, each a `Network` or a `QuantizedNetwork`. The others are compared with
            the first.
        x: The samples, as `predict` takes them.
        y: Their true labels or values.
        metrics: Further scores for the table, as an `Experiment` takes them.

    Returns:
        A `Comparison`, which has three tables and a plot.

    Raises:
        TypeError: If `networks` is not a dict of networks, or `x` does not hold real numbers.
        ValueError: If `networks` is empty, the networks predict different things, `x` or `y` does not suit them, or a
            metric does not suit the task.
    """
    if not isinstance(networks, Mapping):
        raise TypeError(f"networks must be a dict of labels to networks, not a {type(networks).__name__}")
    if not networks:
        raise ValueError("networks ({}) must hold at least one network")
    for label, network in networks.items():
        if not isinstance(network, Network | QuantizedNetwork):
            raise TypeError(
                f"networks[{label!r}] must be a Network, such as run.network, or a QuantizedNetwork, "
                f"not a {type(network).__name__}"
            )
    spec = _common_spec(networks, y)
    metrics = checked_metrics(metrics, spec)
    rows = {}
    predictions = {}
    warnings = dict[str, None]()
    for label, network in networks.items():
        with prefix_errors(f"networks[{label!r}]"):
            (scores, messages), predictions[label] = evaluate_network(network, spec, x, y, metrics)
        rows[label] = scores | live_counts(network)
        warnings |= dict.fromkeys(messages)
    for message in warnings:
        warn(message)
    return Comparison(rows, predictions, y, x.index if isinstance(x, pd.DataFrame) else None)


def _common_spec(networks: Networks, y: Any) -> TaskSpec:
    """The task that all the networks share. It has the first one's scaling, so that the losses can be compared."""
    specs: dict[Hashable, TaskSpec] = {label: spec_of_network(network) for label, network in networks.items()}
    scaling = next(iter(specs.values())).scaling
    known = {label: spec for label, spec in specs.items() if spec.classes is not None or spec.columns}
    if not known:
        return _inferred_spec(graph_of(next(iter(networks.values()))).output_shape, y) or TaskSpec(scaling=scaling)
    (first, spec), *others = known.items()
    for label, other in others:
        ours, theirs = (replace(each.without_observed, scaling=None).to_json() for each in (spec, other))
        if ours != theirs:
            raise ValueError(
                f"networks must predict the same things in the same order, but {first!r} has {ours!r:.100}, "
                f"and {label!r} has {theirs!r:.100}"
            )
    spec = next((each for each in known.values() if each.positive is not None), spec)
    return replace(spec, scaling=scaling if spec.classes is None else None)


def _inferred_spec(output_shape: tuple[int, ...], y: Any) -> TaskSpec | None:
    """The task of networks without classes. One label a sample for several outputs can only be an output's position."""
    if np.ndim(y) != 1 or len(output_shape) != 1 or output_shape == (1,):
        return None
    if checked_labels(y, "y").dtype.kind == "U":
        raise ValueError(
            "y holds text, and none of the networks has classes; "
            "give one its labels in the order of its outputs, as in network.classes = data.classes"
        )
    return TaskSpec(np.arange(output_shape[0]))
