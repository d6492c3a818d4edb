"""A network in integers, for a device."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._deploy.c.footprint import footprint_of, layer_costs
from workbench._deploy.c.header import header
from workbench._deploy.c.program import Program
from workbench._deploy.c.source import source
from workbench._deploy.c.text import checked_identifier
from workbench._deploy.calibration import Calibration
from workbench._deploy.folding import Folded, fold
from workbench._deploy.integers import Grid, IntegerModel, check_sizes
from workbench._deploy.rounding import integer_model
from workbench._disk import PathLike, checked_path, write_atomically, write_together
from workbench._engines.native.inference import observe
from workbench._engines.native.integers import IntegerInference
from workbench._extras import pd
from workbench._files.network import Description
from workbench._files.quantized import Quantized, quantized_to_bytes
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
        values = self._integers(self._inputs(x)) * np.float32(self._model.grids[self._graph.output.name].scale)
        return values if (scaling := self._goal.scaling) is None else scaling.restored(values).astype(np.float32)

    def footprint(self, *, by_layer: bool = False) -> Any:
        """The `flash_bytes`, `ram_bytes` and `instructions` of `NAME_run` on a Cortex-M4, as `Network.footprint`."""
        return footprint_of(self._model, by_layer=by_layer)

    def summary(self) -> "pd.DataFrame":
        """A row for each layer that the device runs: weights `alive`, `flash_bytes`, and the `error` that it adds.

        The error is what rounding in that layer alone changed in calibration: the RMS, over that of its output.
        """
        alive, costs = self._alive(), layer_costs(Program(self._model))
        rows = [(alive.get(name, 0), flash, self._saved.errors[name]) for name, (flash, _, _) in costs.items()]
        return pd.DataFrame(rows, index=pd.Index(list(costs), name="layer"), columns=["alive", "flash_bytes", "error"])

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. `load_network` opens it."""
        write_atomically(path, quantized_to_bytes(self._contents))

    def to_c(self, directory: PathLike, name: str = "model") -> tuple[Path, Path]:
        """Write `NAME.h` and `NAME.c` into the directory, which is made if need be, and return their paths."""
        name, folder = checked_identifier("name", name), checked_path("directory", directory)
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"directory ({str(directory)!r}) must be a folder, but is a file")
        program, sample = Program(self._model), self._saved.sample
        scale, zero = self._model.grids[self._graph.input.name]
        answer = self._integers(((sample[None] - np.float32(zero)) * np.float32(scale)).astype(np.float32)).astype(
            np.int16
        )
        about = name, program, self._goal, self.encoder
        texts = header(*about), source(*about, (sample, answer))
        paths = folder / f"{name}.h", folder / f"{name}.c"
        folder.mkdir(parents=True, exist_ok=True)
        write_together({path: text.encode("ascii") for path, text in zip(paths, texts, strict=True)})
        return paths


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


def uncalibrated(graph: Graph, params: Params) -> IntegerModel:
    """On made-up grids. Its weights, and so its footprint, are those that any calibration gives."""
    return integer_model(_checked_fold(graph, params), defaultdict(lambda: Grid(1, 0)))


def calibrated(description: Description, params: Params, x: NDArray[Any]) -> QuantizedNetwork:
    folded = _checked_fold(description.graph, params)
    calibration = Calibration(folded, x, observe)
    model = calibration.model(lambda model, samples: IntegerInference(model).observe(samples))
    sample = model.grids[model.graph.input.name].quantized(calibration.mosaic()).astype(np.int8)
    return QuantizedNetwork(Quantized(model, description.goal, description.encoder, calibration.errors(model), sample))
