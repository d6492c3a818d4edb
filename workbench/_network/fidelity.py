"""How well other outputs keep a float network's predictions on some samples: in each class, or in each output."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.task_spec import TaskSpec
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Bools, Buffer, Doubles, Ints, Params
from workbench._network.predictions import Predictions, head_of
from workbench._notices import counted, quoted
from workbench._ops.activations import Activation, function_of
from workbench._ops.merge import Join
from workbench._ops.reshape import Move
from workbench._ops.softmax import Softmax

_MOST_LOST = 0.04
"""The share of a class whose predictions may change before that is damage."""
_MOST_ERROR = 0.15
"""The error that counts as damage in an output that is a quantity. One that has lost all meaning has about 0.4."""
_MOST_ERROR_OF_FEW = 0.25
_MOST_OF_SPAN = 0.03
"""The share of its span that a probability, or any other bounded output, may be off by."""
_FEW_OUTPUTS = 8
_ENOUGH_SAMPLES = 16
_EXTREME = 8
"""From this many usual deviations, an output is a rare large one."""
_MOST_QUIET_SPREAD = 0.05
_LARGEST_EVENT = 100
"""Networks are trained on targets of about 1. Outputs that usually vary far less are waiting for an event."""


class Damage(NamedTuple):
    """A loss of accuracy that the user must be warned of."""

    rows: Ints
    """The samples that show it, the worst first."""
    description: str


class Fidelity:
    """Compares other outputs with the float network's, which are `exact`."""

    def __init__(self, exact: NDArray[Any]) -> None:
        self._exact = _by_channel(exact)
        self._median = np.median(self._exact, axis=(0, 1))
        self._deviation = _rms(self._exact - self._median, axis=1)
        self._groups: list[Ints] = []

    def _sample_errors(self, outputs: NDArray[Any], rows: Ints | slice) -> Doubles:
        """Errors from 0 to about 1, with a row for each sample."""
        raise NotImplementedError

    def damage(self, outputs: NDArray[Any]) -> Damage | None:
        """The worst way in which these outputs fail to keep the predictions, if they do."""
        raise NotImplementedError

    def error(self, outputs: NDArray[Any], rows: Ints) -> float:
        """The error of the outputs for just those samples, in the output where it is largest."""
        return float(self._sample_errors(outputs, rows).mean(axis=0).max())

    def errors(self, outputs: NDArray[Any]) -> Doubles:
        """The error of each group of samples. The worst output counts for as much as all of them together."""
        errors = self._sample_errors(outputs, slice(None))
        means = np.array([errors[rows].mean(axis=0) for rows in self._groups])
        return np.asarray((means.max(axis=1) + means.mean(axis=1)) / 2)


class _ByClass(Fidelity):
    """Judges a classifier. `targets` are the labels, if known, as a `TaskSpec` encodes them."""

    def __init__(self, graph: Graph, spec: TaskSpec, exact: NDArray[Any], targets: NDArray[Any] | None) -> None:
        super().__init__(exact)
        self._predictions = Predictions(spec, exact, head_of(graph, spec))
        self._classes = np.asarray(spec.classes)
        self._size = _rms(self._deviation, axis=1)
        self._size += np.median(self._size) or 1
        self._is_labelled = targets is not None
        predicted = self._one_hot(self._predictions.predicted)
        self._truth = predicted if targets is None else self._one_hot(targets)
        members = np.hstack([self._truth, predicted, np.ones((len(exact), 1), bool)])
        self._groups = [np.flatnonzero(column) for column in members.T if column.any()]

    def _one_hot(self, labels: NDArray[Any]) -> Bools:
        return np.asarray(labels if labels.ndim > 1 else labels[:, None] == np.arange(len(self._classes)), bool)

    def _changes(self, outputs: NDArray[Any], rows: Ints | slice) -> tuple[Predictions, Doubles, Doubles]:
        """The predictions, and for each sample how far its probabilities and its outputs have moved."""
        predictions = Predictions(self._predictions.spec, outputs, self._predictions.head)
        moved = _rms(_by_channel(outputs) - self._exact[rows], axis=(1, 2)) / self._size[rows]
        return (
            predictions,
            abs(predictions.probabilities - self._predictions.probabilities[rows]).max(axis=1),
            np.minimum(moved, 1),
        )

    def _sample_errors(self, outputs: NDArray[Any], rows: Ints | slice) -> Doubles:
        _, shifts, moved = self._changes(outputs, rows)
        return (shifts + moved / 4)[:, None]

    def damage(self, outputs: NDArray[Any]) -> Damage | None:
        predictions, shifts, moved = self._changes(outputs, slice(None))
        before, after = (self._one_hot(it.predicted) for it in (self._predictions, predictions))
        # A near tie may fall either way.
        is_real = (shifts > 0.1) | ((moved > 0.25) & (shifts > 0.01))
        sides = [(True, "of class" if self._is_labelled else "that the float network puts in class")]
        if self._predictions.spec.is_multilabel:
            sides = [(True, "with the label"), (False, "without the label")]
        worst = _MOST_LOST
        found = None
        for side, words in sides:
            members = self._truth == side
            right_before, right_after = (members & (it == side) for it in (before, after))
            lost = right_before & ~right_after & is_real[:, None]
            net = lost.sum(axis=0) - (right_after & ~right_before & is_real[:, None]).sum(axis=0)
            sizes = members.sum(axis=0)
            is_clear = (net > 2) | (lost & (shifts > 0.5)[:, None]).any(axis=0)
            shares = np.where(is_clear, net / np.maximum(sizes, 1), 0)
            at = int(shares.argmax())
            if shares[at] > worst:
                worst = shares[at]
                rows = np.flatnonzero(lost[:, at])
                found = Damage(
                    rows[np.argsort(-shifts[rows])],
                    f"of the {sizes[at]:,} samples {words} {quoted(self._classes[at : at + 1].tolist())}, it answers "
                    f"so for {right_after[:, at].sum():,} and the float network for {right_before[:, at].sum():,}",
                )
        return found


class _ByOutput(Fidelity):
    """Judges a regression. A sample's error is a share of its own distance from the median plus the usual one."""

    def __init__(
        self,
        graph: Graph,
        params: Params,
        spec: TaskSpec,
        x: NDArray[Any],
        exact: NDArray[Any],
        targets: NDArray[Any] | None,
    ) -> None:
        super().__init__(exact)
        self._names = spec.columns or range(len(self._median))
        self._units = spec.scaling.scale if spec.scaling else np.ones(len(self._median))
        usual = 1.5 * np.median(self._deviation, axis=0)
        heads = list(_heads(graph.output, 0))
        for _, part in heads:
            if len(usual[part]) > _FEW_OUTPUTS:  # Of many like outputs, some hardly vary, as an image's corners.
                usual[part] = np.maximum(usual[part], 0.25 * _rms(self._deviation[:, part], axis=(0, 1)))
        self._spans = np.concatenate([np.full(len(usual[part]), _span(node)) for node, part in heads])
        scores = (self._deviation / self._spread(usual, slice(None), least=1e-9)).max(axis=1)
        ranked = np.argsort(-scores)
        is_quiet = usual < _MOST_QUIET_SPREAD
        is_event = is_quiet & (self._deviation > _EXTREME * usual) & (self._deviation < _LARGEST_EVENT)
        if targets is None:
            # One sample that is far from all others is taken for a fault in the data, unless it is such an event.
            is_alone = len(ranked) > 3 and scores[ranked[0]] > max(_EXTREME, 2 * scores[ranked[1]])
            is_expected = is_event[ranked[0], self._deviation[ranked[0]].argmax()]
            ranked = ranked[int(is_alone and not is_expected) :]
            self._tolerance = np.concatenate(
                [_uninformative(it, params, self._median[part], usual[part]) for it, part in heads]
            )
            self._tolerance *= not _has_levels(x)
        else:
            residuals = _rms(_by_channel(targets) - self._exact, axis=1)
            # So is one with an extreme output and no such target.
            is_spurious = (_rms(_by_channel(targets) - self._median, axis=1) < self._deviation / 4) & (
                self._deviation > _EXTREME * (usual + np.median(residuals, axis=0))
            )
            if not is_spurious.any(axis=1).all():
                ranked = ranked[~is_spurious[ranked].any(axis=1)]
            self._tolerance = 2 * np.median(residuals, axis=0)
        # Beside rare large outputs, the small variation of the others means nothing.
        # But a few faults must not hide a real loss.
        most = np.where(is_quiet, np.inf, np.maximum(3 * usual, 1e-5 * abs(self._median)))
        self._usual = np.minimum(self._spread(usual, ranked, least=0.003), most)
        noise = np.maximum(0.1 * self._spans, 0.02 * (self._deviation * is_event)[ranked].max(axis=0))
        self._tolerance = np.maximum(self._tolerance, np.minimum(self._spread(noise, ranked, least=0.05), most))
        sizes = {len(ranked), int((scores[ranked] > _EXTREME).sum()), len(ranked) // 100, min(3, len(ranked))}
        self._groups = [np.arange(len(exact)), *(ranked[:count] for count in sorted(sizes - {0, len(ranked)}))]

    def _spread(self, usual: Doubles, rows: Ints | slice, least: float) -> Doubles:
        """The usual spread, raised to a share of the whole. An output that never varies goes by the others."""
        whole = _rms(self._deviation[rows], axis=0)
        spread = np.maximum(np.maximum(usual, least * whole), 1e-5 * abs(self._median))
        return np.where(whole > 0, spread, np.maximum(abs(self._median), whole.max() or 1))

    def _sample_errors(self, outputs: NDArray[Any], rows: Ints | slice, tolerance: Doubles | float = 0) -> Doubles:
        errors = _rms(_by_channel(outputs) - self._exact[rows], axis=1)
        return np.asarray(np.minimum(errors / (self._deviation[rows] + np.maximum(self._usual, tolerance)), 1))

    def damage(self, outputs: NDArray[Any]) -> Damage | None:
        errors = self._sample_errors(outputs, slice(None), self._tolerance)
        residuals = _rms(_by_channel(outputs) - self._exact, axis=1)
        for rows in self._groups:
            is_all = len(rows) == len(errors)
            excess = errors[rows].mean(axis=0) / (_MOST_ERROR if is_all else _MOST_ERROR_OF_FEW)
            if is_all:
                excess = np.maximum(
                    excess, residuals.mean(axis=0) / np.where(self._spans, self._spans, np.inf) / _MOST_OF_SPAN
                )
            at = int(excess.argmax())
            if excess[at] > 1:
                which = "the samples" if is_all else f"the {counted(len(rows), 'sample')} with the most extreme outputs"
                residual, usual = (np.median(it[rows, at]) for it in (residuals, self._deviation))
                return Damage(
                    rows[np.argsort(-errors[rows, at])],
                    f"on {which}, output {self._names[at]!r} is typically {usual * self._units[at]:.3g} from its "
                    f"median, and off by {residual * self._units[at]:.3g}",
                )
        return None


def fidelity(
    graph: Graph, params: Params, spec: TaskSpec, x: NDArray[Any], exact: NDArray[Any], targets: NDArray[Any] | None
) -> Fidelity:
    if spec.classes is not None and exact.ndim == 2:
        return _ByClass(graph, spec, exact, targets)
    return _ByOutput(graph, params, spec, x, exact, targets)


def _heads(node: Node, start: int) -> Iterator[tuple[Node, slice]]:
    """The nodes whose outputs are joined to make this one's, each with its channels there."""
    if isinstance(node.op, Join) or (isinstance(node.op, Move) and node.input_shape[-1] == node.output_shape[-1]):
        for earlier in node.inputs:
            yield from _heads(earlier, start)
            start += earlier.output_shape[-1]
    else:
        yield node, slice(start, start + node.output_shape[-1])


def _span(node: Node) -> float:
    """How far an output such as a sigmoid's can vary; 0 for one that has no such limit."""
    if isinstance(node.op, Softmax):
        return float(not node.op.log)
    span = float(np.ptp(function_of(node.op)(np.array([-1e3, 1e3])))) if isinstance(node.op, Activation) else 0
    return span if span <= 2 else 0


def _uninformative(node: Node, params: Params, median: Doubles, spread: Doubles) -> Doubles:
    """The variation of each output that is too small beside its level to mean anything, as in an untrained network.

    A level that the last bias adds is only the offset of the user's units.
    """
    bias = params[node.name][Buffer.BIAS] if Buffer.BIAS in node.parameter_shapes else 0
    levels = np.minimum(abs(median), abs(median - bias))
    usual = np.median(levels)  # The terms of one output may cancel by chance.
    return np.asarray(0.1 * np.where(spread < usual / 100, np.maximum(levels, usual), levels))


def _has_levels(x: NDArray[Any]) -> bool:
    """Whether a channel varies little beside its level, as raw readings do. The outputs may then do the same."""
    low, high = (it(x, axis=tuple(range(x.ndim - 1))).astype(np.float64) for it in (np.min, np.max))
    return len(x) >= _ENOUGH_SAMPLES and bool(((high > low) & (abs(high + low) > _EXTREME * (high - low))).any())


def _by_channel(outputs: NDArray[Any]) -> Doubles:
    return outputs.reshape(len(outputs), -1, outputs.shape[-1]).astype(np.float64)


def _rms(values: Doubles, axis: int | tuple[int, ...]) -> Doubles:
    return np.asarray(np.sqrt(np.square(values).mean(axis=axis)))
