"""What float and quantized networks have in common: from their outputs to probabilities, labels and scores."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._checks import prefix_errors
from workbench._data.encoders import AnyEncoder
from workbench._data.inputs import checked_inputs, row_chunks
from workbench._data.part import Samples
from workbench._data.signals.encoder import RecordingEncoder, are_silent, finished, frames_of, values_of, windows_of
from workbench._data.tables.encoder import Encoder
from workbench._data.task_spec import TaskSpec
from workbench._device.target import Target
from workbench._disk import PathLike
from workbench._extras import pd
from workbench._forking import Lock
from workbench._graph.graph import Graph
from workbench._graph.shapes import Shape
from workbench._network.deployment import Deployment
from workbench._network.metrics import MetricsLike, checked_metrics
from workbench._network.predictions import Predictions, head_of
from workbench._network.raw_inputs import refuse_raw_rows
from workbench._network.scanning import scan_table
from workbench._network.scores import Scores, score_predictions
from workbench._notices import warn


class NetworkBase:
    """The base class of `Network` and `QuantizedNetwork`, which each supply `predict`."""

    _graph: Graph
    _lock: Lock
    _trained_for: TaskSpec
    _deployment: Deployment
    classes: NDArray[Any] | None
    encoder: AnyEncoder | None

    def predict(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        raise NotImplementedError

    def _inputs(self, x: "ArrayLike | pd.DataFrame", name: str = "x") -> NDArray[Any]:
        array = model_inputs(x, self.encoder, self._trained_for.byte_inputs, name)
        shape = self._graph.input_shape
        if array.shape[1:] != shape:
            hint = f"; for one sample, pass {name}[None]" if array.shape == shape else ""
            if isinstance(self.encoder, RecordingEncoder) and not hint:
                hint = "; for a recording, use scan"
            raise ValueError(
                f"{name} (shape {array.shape}) must have shape (batch, {', '.join(map(str, shape))}){hint}"
            )
        return array

    @property
    def _spec(self) -> TaskSpec:
        """The task that it was trained for, with any `classes` that the user has set since."""
        trained = self._trained_for
        if self.classes is None:
            return replace(trained, classes=None, is_multilabel=False, positive=None)
        classes = np.asarray(self.classes)
        positive = trained.positive if len(classes) == 2 else None
        return replace(trained, classes=classes, columns=None, scaling=None, positive=positive)

    def _with_head_for(self, spec: TaskSpec) -> "NetworkBase":
        """The form of this network that suits the task: with or without a softmax at its end."""
        return self

    def _class_predictions(self, x: "ArrayLike | pd.DataFrame") -> Predictions:
        if self.classes is None:
            raise _no_classes()
        return predictions_of(self, self._spec, x)

    def predict_proba(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """Compute a classifier's probability for each class.

        Args:
            x: The samples, as `predict` takes them.

        Returns:
            A float32 array with a row for each sample, and a column for each of `classes` in their order. Each row adds
            up to 1, except for multi-label data, where each label has a probability of its own.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `classes` is None or does not fit the outputs, or if `predict` would refuse `x`.
        """
        return self._class_predictions(x).probabilities.astype(np.float32)

    def predict_labels(self, x: "ArrayLike | pd.DataFrame") -> NDArray[Any]:
        """Give a classifier's likeliest class for each sample.

        Args:
            x: The samples, as `predict` takes them.

        Returns:
            An array with one of `classes` for each sample. For multi-label data, each sample has a row with a 0 or a 1
            for each label.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `classes` is None or does not fit the outputs, or if `predict` would refuse `x`.
        """
        return self._class_predictions(x).labels

    def scan(self, recording: "ArrayLike | pd.DataFrame | PathLike") -> "pd.DataFrame":
        """Give the answer for each window along a recording, as a device's stream would.

        A `QuantizedNetwork` gives the answers of the C's `NAME_push` to the bit, because it computes the features in
        integers too. A row's answer is that of the push that holds the last time step of its window. Its label is the
        class that `NAME_best` gives, and its probability is within one point of that function's percentage. `predict`
        and `evaluate` take windows from the float encoder, so their answers can differ a little.

        Args:
            recording: An array of shape `(time,)` or `(time, channels)`, at the sample rate of the training data. Sound
                in floats has a full scale of 1, and an int16 array always means a device's samples. A network of sound
                also takes the path of a sound file. A network of a sensor log also takes a DataFrame: the channels are
                found by name, missing values are filled, and the rows are read as one stream from the oldest on.

        Returns:
            A DataFrame with a row for each window. The column `end` is the time step after the window's last one. A
            classifier adds `label` and `probability`, and a multi-label network a column of probabilities for each
            label. A regression adds a column for each target, which is named `value` if the target has no name.

            If the features have `level`, a window that is far quieter than any in training counts as silent. Its label
            is None, and its numbers are NaN.

        Raises:
            FileNotFoundError: If `recording` names a file that is missing.
            ValueError: If the network has no encoder of recordings. It is also raised if the recording is empty, has
                other channels, or plainly has another scale than the training data.
        """
        if not isinstance(self.encoder, RecordingEncoder):
            raise ValueError(
                "scan needs a network that was trained on recordings: on Dataset.from_audio, from_recordings, or a "
                "table with window="
            )
        spec = self._spec
        network = self._with_head_for(spec)
        outputs, silent = network._scanned(self.encoder, values_of(self.encoder, recording))  # noqa: SLF001
        return scan_table(self.encoder, Predictions(spec, outputs, head_of(graph_of(network), spec)), silent)

    def _scanned(self, encoder: RecordingEncoder, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The outputs for each window of those (time, channels), and whether it is silent."""
        windows = windows_of(encoder, frames_of(encoder, values))
        outputs = [self.predict(finished(encoder, windows[some])) for some in row_chunks(windows.shape)]
        return np.concatenate(outputs), are_silent(encoder, windows)

    def evaluate(self, x: "ArrayLike | pd.DataFrame", y: Any, *, metrics: MetricsLike = ()) -> "pd.Series[float]":
        """Score the network on labelled samples.

        Args:
            x: The samples, as `predict` takes them.
            y: The true labels or target values, in the form that a `Dataset` takes.
            metrics: Further scores, as `Experiment` takes them: names such as `"roc_auc"` or `"mae"`, or a dict from
                names to functions of your own.

        Returns:
            A Series with `loss`, `accuracy` and an entry for each metric. The loss is the cross-entropy, or the mean
            squared error for a regression, in standardised units if the targets were standardised. It has no class
            weights, because those belong to an experiment. The accuracy is from 0 to 1, and is NaN for a regression. A
            metric that is undefined on these samples is NaN, with a warning.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `x` is empty, if `y` does not fit `x` or the network, or if a metric is unknown or does not
                suit the task. It is also raised for a classifier whose `classes` is None.
        """
        if self.classes is None and self._graph.output_shape != (1,) and np.ndim(y) == 1:
            raise _no_classes()  # One label for several outputs: a classifier, built or imported but not trained here.
        scores, _ = evaluate_network(self, self._spec, x, y, metrics)
        for message in scores.warnings:
            warn(message)
        return pd.Series(scores.values)


def model_inputs(x: Any, encoder: AnyEncoder | None, byte_inputs: bool | None, name: str = "x") -> NDArray[Any]:
    """A user's inputs as a trained model reads them. A DataFrame goes through its encoder."""
    pandas = sys.modules.get("pandas")  # Without it there is no DataFrame, and it is slow to import.
    if encoder is not None and pandas is not None and isinstance(x, pandas.DataFrame):
        return checked_inputs(encoder(x), name)
    inputs = checked_inputs(x, name, byte_inputs)
    if isinstance(encoder, Encoder):
        refuse_raw_rows(inputs, encoder, name)
    return inputs


def _no_classes() -> ValueError:
    return ValueError(
        "the network has no classes, as it was not trained here as a classifier. If it is one, give it its "
        "labels in the order of its outputs, as in network.classes = data.classes"
    )


def spec_of_network(network: NetworkBase) -> TaskSpec:
    return network._spec  # noqa: SLF001


def deployment_of(network: NetworkBase) -> Deployment:
    return network._deployment  # noqa: SLF001


def remembered_target(network: NetworkBase) -> Target | None:
    return deployment_of(network).target


def remembered_four_bit(network: NetworkBase) -> frozenset[str]:
    return deployment_of(network).four_bit


def graph_of(network: NetworkBase) -> Graph:
    return network._graph  # noqa: SLF001


def predictions_of(network: NetworkBase, spec: TaskSpec, x: Any) -> Predictions:
    with prefix_errors("the network does not fit its classes"):
        spec.check_width(graph_of(network).output_shape[-1])
    network = network._with_head_for(spec)  # noqa: SLF001
    return Predictions(spec, network.predict(x), head_of(graph_of(network), spec))


def evaluate_network(
    network: NetworkBase, spec: TaskSpec, x: Any, y: Any, metrics: MetricsLike
) -> tuple[Scores, Predictions]:
    """A network's scores on a user's own inputs and labels, and the predictions behind them."""
    graph = graph_of(network)
    checked = checked_metrics(metrics, spec)
    spec = spec.with_byte_inputs(spec_of_network(network).byte_inputs)
    samples = labelled_samples(graph.input_shape, spec, network.encoder, x, y)
    check_target_shape(graph.output_shape, spec, samples.targets)
    predictions = predictions_of(network, spec, samples.source)
    return score_predictions(predictions, samples.targets, y, checked), predictions


def labelled_samples(shape: Shape, spec: TaskSpec, encoder: AnyEncoder | None, x: Any, y: Any) -> Samples:
    """A user's own inputs and labels as samples, checked and encoded."""
    inputs = model_inputs(x, encoder, spec.byte_inputs)
    targets = spec.encode(y)
    if len(inputs) == 0 or inputs.shape[1:] != shape:
        raise ValueError(f"x must hold at least one sample of shape {shape}, but has shape {inputs.shape}")
    if len(targets) != len(inputs):
        raise ValueError(f"x has {len(inputs)} rows but y has {len(targets)}; they must have as many")
    return Samples(inputs, np.arange(len(inputs), dtype=np.int64), targets)


def check_target_shape(output_shape: Shape, spec: TaskSpec, targets: NDArray[Any]) -> None:
    if spec.classes is None and targets.shape[1:] != output_shape:
        wanted = " x ".join(map(str, output_shape))
        given = " x ".join(map(str, targets.shape[1:]))
        raise ValueError(f"y must have {wanted} values a sample, not {given}")
