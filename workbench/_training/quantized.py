"""A network in integers, for a device."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._data.dataset import Dataset, UnloadedData, samples_of
from workbench._data.goal import Goal
from workbench._deploy.c.firmware import Firmware
from workbench._deploy.calibration import Calibration, drawn_rows
from workbench._deploy.folding import Folded, fold
from workbench._deploy.integers import Grid, IntegerModel, check_sizes
from workbench._deploy.rounding import integer_model
from workbench._disk import PathLike, write_atomically
from workbench._engines.native.inference import observe
from workbench._engines.native.integers import IntegerInference
from workbench._extras import pd
from workbench._files.container import file_kind
from workbench._files.network import Description
from workbench._files.quantized import KIND, Quantized, quantized_to_bytes
from workbench._forking import Lock
from workbench._graph.graph import Graph
from workbench._graph.parameters import check_shapes
from workbench._graph.store import Buffer, Floats, Params
from workbench._training.predicting import Predicting


class QuantizedNetwork(Predicting):
    """Predicts with the very integers that its C computes. Get one from `Network.quantize` or `load_network`.

    `classes` and `encoder` are those of the network that it was made from.
    """

    def __init__(self, _contents: Quantized) -> None:
        if not isinstance(_contents, Quantized):
            raise TypeError("a QuantizedNetwork comes from network.quantize(data) or from load_network(path)")
        self._saved, self._model, self._graph = _contents, _contents.model, _contents.model.graph
        self._trained_for, self.classes, self.encoder = _contents.goal, _contents.goal.classes, _contents.encoder
        self._lock, self._inference = Lock(), IntegerInference(self._model)

    @property
    def _contents(self) -> Quantized:
        return self._saved._replace(goal=self._goal, encoder=self.encoder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans hold raw addresses, so no copy takes them along."""
        return type(self), (self._contents,)

    def __repr__(self) -> str:
        shapes = f"{self._graph.input_shape} -> {self._graph.output_shape}"
        return f"<QuantizedNetwork {shapes}, {sum(self._alive().values()):,} int8 weights>"

    def _alive(self) -> dict[str, int]:
        return {it.name: int(np.count_nonzero(self._model.numbers[it.name].weights)) for it in self._graph.weighted}

    def _integers(self, x: NDArray[Any]) -> Floats:
        with self._lock:
            return self._inference.predict(x) if len(x) else np.empty((0, *self._graph.output_shape), np.float32)

    def predict(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """What `NAME_predict` gives, to the bit. It takes what `Network.predict` takes."""
        values = self._model.real_outputs(self._integers(self._inputs(x)))
        return values if (scaling := self._goal.scaling) is None else scaling.restored(values).astype(np.float32)

    @property
    def _firmware(self) -> Firmware:
        return Firmware(self._model, self._goal, self.encoder)

    def footprint(self, *, by_layer: bool = False) -> Any:
        """What its C takes on a Cortex-M4, as `Network.footprint` gives it."""
        return self._firmware.footprint(by_layer=by_layer)

    def summary(self) -> "pd.DataFrame":
        """A row for each layer that the device runs: weights `alive`, `flash_bytes`, and the `error` that it adds.

        The error is what rounding in that layer alone changed in calibration: the RMS, over that of its output.
        """
        alive, costs = self._alive(), self._firmware.flash_by_layer()
        rows = [(alive.get(name, 0), flash, self._saved.errors[name]) for name, flash in costs.items()]
        return pd.DataFrame(rows, index=pd.Index(list(costs), name="layer"), columns=["alive", "flash_bytes", "error"])

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. `load_network` opens it."""
        write_atomically(path, quantized_to_bytes(self._contents), file_kind(KIND))

    def to_c(self, directory: PathLike, name: str = "model") -> tuple[Path, Path]:
        """Write `NAME.h` and `NAME.c` into the directory, which is made if need be, and return their paths."""
        return self._firmware.write(directory, name, self._run)

    def _run(self, sample: NDArray[np.int8]) -> Floats:
        """What `NAME_run` gives for one sample."""
        scale, zero = self._model.grids[self._graph.input.name]
        x = (sample[None] - np.float32(zero)) * np.float32(scale)
        return IntegerInference(replace(self._model, input_scales=None)).predict(x.astype(np.float32))


def alive_of(network: QuantizedNetwork) -> dict[str, int]:
    return network._alive()  # noqa: SLF001


def integers_of(network: QuantizedNetwork) -> IntegerModel:
    return network._model  # noqa: SLF001


def _checked_fold(graph: Graph, params: Params) -> Folded:
    check_sizes(graph)
    check_shapes(graph, params)
    for node in graph.nodes:
        store = params[node.name]
        for key in node.parameter_shapes:
            counted = store.get(Buffer.MASK, True) if key == Buffer.WEIGHTS else True
            if not (finite := np.isfinite(store[key])).all() and np.logical_and(counted, ~finite).any():
                raise ValueError(
                    f"the network must be finite, but {key.name} of layer {node.name!r} holds NaN or infinity"
                )
    return fold(graph, params)


def uncalibrated(graph: Graph, params: Params, goal: Goal | None = None) -> IntegerModel:
    """On made-up grids. Its weights, and so its footprint, are those that any calibration gives."""
    return integer_model(_checked_fold(graph, params), defaultdict(lambda: Grid(1, 0)))


def quantize_network(
    description: Description, params: Params, data: Any, read: Callable[[Any, str], NDArray[Any]], *, warns: bool = True
) -> QuantizedNetwork:
    """The network in int8. `data` is a Dataset or samples, and `read` makes the network's inputs of samples."""
    if isinstance(data, Dataset | UnloadedData):
        samples, _ = samples_of(data)
        data = samples.source[samples.rows[drawn_rows(len(samples))]]  # The whole may not fit in memory.
    x = read(data, "data")
    if not len(x):
        raise ValueError(f"data (shape {x.shape}) must hold at least one sample to calibrate on")
    return calibrated(description, params, x)


def calibrated(description: Description, params: Params, x: NDArray[Any]) -> QuantizedNetwork:
    folded = _checked_fold(description.graph, params)
    calibration = Calibration(folded, x, observe)
    model = calibration.model(lambda model, samples: IntegerInference(model).observe(samples))
    return QuantizedNetwork(Quantized(model, description.goal, description.encoder, calibration.errors(model)))
