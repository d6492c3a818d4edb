"""The C back end's entry point: a model's two files, and what they take on a device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.goal import Goal
from workbench._data.tables.encoder import Encoder
from workbench._deploy.c.footprint import footprint_of, layer_costs
from workbench._deploy.c.header import header
from workbench._deploy.c.program import Program
from workbench._deploy.c.source import source
from workbench._deploy.c.text import checked_identifier
from workbench._deploy.integers import IntegerModel
from workbench._disk import PathLike, checked_path, write_together


class Firmware:
    def __init__(self, model: IntegerModel, goal: Goal, encoder: Encoder | None) -> None:
        self._model = model
        self._goal = goal
        self._encoder = encoder

    def footprint(self, *, by_layer: bool) -> Any:
        return footprint_of(self._model, by_layer=by_layer)

    def flash_by_layer(self) -> dict[str, int]:
        """The flash of each node of the graph, without what belongs to no layer."""
        return {name: flash for name, (flash, _, _) in layer_costs(Program(self._model)).items()}

    def write(
        self, directory: PathLike, name: str, run: Callable[[NDArray[np.int8]], NDArray[Any]]
    ) -> tuple[Path, Path]:
        """`run` is NAME_run in Python: it takes one int8 sample, and gives the output's integers in any dtype."""
        name = checked_identifier("name", name)
        folder = checked_path("directory", directory)
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"directory ({str(directory)!r}) must be a folder, but is a file")
        sample = np.random.default_rng(0).integers(-128, 128, self._model.graph.input_shape, np.int8)
        about = name, Program(self._model), self._goal, self._encoder
        texts = header(*about), source(*about, (sample, run(sample).astype(np.int16)))
        paths = folder / f"{name}.h", folder / f"{name}.c"
        folder.mkdir(parents=True, exist_ok=True)
        write_together({path: text.encode("ascii") for path, text in zip(paths, texts, strict=True)})
        return paths
