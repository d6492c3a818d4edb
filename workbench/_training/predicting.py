"""What float and quantized networks have in common: from their outputs to probabilities, labels and scores."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._data.inputs import model_inputs
from workbench._data.part import Samples
from workbench._data.tables.encoder import Encoder
from workbench._data.targets import encode_targets
from workbench._extras import pd
from workbench._forking import Lock
from workbench._graph.graph import Graph
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._ops.activations import has_sigmoid_head


class Predicting:
    _graph: Graph
    _lock: Lock
    classes: NDArray[Any] | None
    encoder: Encoder | None

    def predict(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        raise NotImplementedError

    def _inputs(self, x: "ArrayLike | pd.DataFrame", name: str = "x") -> NDArray[Any]:
        array, shape = model_inputs(x, self.encoder, name), self._graph.input_shape
        if array.shape[1:] != shape:
            hint = f"; for one sample, pass {name}[None]" if array.shape == shape else ""
            raise ValueError(
                f"{name} (shape {array.shape}) must have shape (batch, {', '.join(map(str, shape))}){hint}"
            )
        return array

    def _class_list(self) -> NDArray[Any]:
        if self.classes is None:
            raise ValueError(
                "the network has no classes, as it was not trained here as a classifier. If it is one, give it its "
                "labels in the order of its outputs, as in network.classes = data.classes"
            )
        return np.asarray(self.classes)

    def _by_class(self, outputs: Floats) -> Floats:
        """A score for each class. A model may have more outputs than classes, or one for two."""
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1:] == (1,) else outputs[:, : len(self._class_list())]

    def predict_proba(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """The probability of each of `classes`, in their order. Each row adds up to 1."""
        self._class_list()
        scores = self._by_class(self.predict(x))
        chances = (
            scores + np.float32(1e-30)
            if has_sigmoid_head(self._graph)
            else np.exp(scores - scores.max(axis=1, keepdims=True))
        )
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def predict_labels(self, x: "ArrayLike | pd.DataFrame") -> NDArray[Any]:
        """The likeliest of `classes` for each sample."""
        return np.asarray(self._class_list()[self._by_class(self.predict(x)).argmax(axis=1)])

    def evaluate(self, x: "ArrayLike | pd.DataFrame", y: Any) -> "pd.Series[float]":
        """The `loss` and `accuracy` (NaN for regression) on inputs `x` and labels `y`."""
        if self.classes is None and self._graph.output_shape != (1,) and np.ndim(y) == 1:
            self._class_list()  # One label for several outputs: a classifier, built or imported but not trained here.
        samples = scored_samples(self._graph.input_shape, self.classes, self.encoder, x, y)
        check_target_shape(self._graph.output_shape, self.classes, samples.targets)
        outputs, targets = self.predict(samples.source).astype(np.float64), samples.targets
        if self.classes is None:
            return pd.Series({"loss": np.mean((outputs - targets) ** 2), "accuracy": np.nan})
        if has_sigmoid_head(self._graph):
            is_wanted = np.arange(outputs.shape[1]) == targets[:, None] - (outputs.shape[1] == 1)
            losses = -np.log(np.maximum(np.where(is_wanted, outputs, 1 - outputs), 2.0**-24))
            guesses = outputs[:, 0] > 0.5 if outputs.shape[1] == 1 else outputs.argmax(axis=1)
        else:
            losses = np.logaddexp.reduce(outputs, axis=1) - outputs[np.arange(len(targets)), targets]
            guesses = outputs.argmax(axis=1)
        return pd.Series({"loss": losses.mean(), "accuracy": np.mean(guesses == targets)})


def scored_samples(shape: Shape, classes: NDArray[Any] | None, encoder: Encoder | None, x: Any, y: Any) -> Samples:
    """A user's own inputs and labels, checked."""
    inputs, targets = model_inputs(x, encoder), encode_targets(y, classes)
    if len(inputs) == 0 or inputs.shape[1:] != shape:
        raise ValueError(f"x must hold at least one sample of shape {shape}, but has shape {inputs.shape}")
    if len(targets) != len(inputs):
        raise ValueError(f"x has {len(inputs)} rows but y has {len(targets)}; they must have as many")
    return Samples(inputs, np.arange(len(inputs), dtype=np.int64), targets)


def check_target_shape(output_shape: Shape, classes: NDArray[Any] | None, targets: NDArray[Any]) -> None:
    if classes is None and targets.shape[1:] != output_shape:
        wanted, given = (" x ".join(map(str, shape)) for shape in (output_shape, targets.shape[1:]))
        raise ValueError(f"y must have {wanted} values a sample, not {given}")
