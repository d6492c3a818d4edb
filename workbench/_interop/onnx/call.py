"""One operator of a file, with its inputs as far as they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from workbench._interop.channels_first import Arrays
from workbench._interop.importing.assembly import Assembly
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.onnx.runtime import run_operator


@dataclass(frozen=True)
class Call:
    build: Assembly
    node: onnx.NodeProto
    inputs: list[Any]
    """Views for the model's activations, arrays for constants, and None for those that are left out."""
    opset: int
    follows_lowest_padding: bool = False
    """Whether the zeros around its input stand for minus infinity."""

    @property
    def kind(self) -> str:
        return str(self.node.op_type)

    @property
    def view(self) -> View:
        if not isinstance(self.inputs[0], View):
            raise Unsupported("its first input must follow from the model's input")
        return self.inputs[0]

    def get(self, name: str, default: Any) -> Any:
        values = [onnx.helper.get_attribute_value(it) for it in self.node.attribute if it.name == name]
        value = values[0] if values else default
        return value.decode() if isinstance(value, bytes) else value

    def constant(self, place: int, attribute: str = "") -> Any:
        """An input that must be one, or None. Older opsets have some as attributes."""
        value = self.inputs[place] if place < len(self.inputs) else self.get(attribute, None)
        if isinstance(value, View):
            raise Unsupported("only its first input may follow from the model's input")
        return value

    def arrays(self, *keys: str) -> Arrays:
        """Its inputs after the first, under PyTorch's names."""
        return {key: array for place, key in enumerate(keys, 1) if (array := self.constant(place)) is not None}

    def run_on(self, x: NDArray[Any], *arguments: NDArray[Any] | None) -> list[NDArray[Any]]:
        others = arguments or map(self.constant, range(1, len(self.inputs)))
        return run_operator(self.node, [x, *others], self.opset, self.build.check_size)

    def moved(self, *arguments: NDArray[Any] | None) -> list[View]:
        """Positions count from 1 here, so that padding with zeros marks itself. Float32 holds all within the limit."""
        results = self.run_on((self.view.positions + 1).astype(np.float32), *arguments)
        return [self.view.moved(result.astype(np.int64) - 1, self.build.origin) for result in results]
