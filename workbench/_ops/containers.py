"""Layers made of layers."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from workbench._checks import whole_number
from workbench._graph.node import Layer
from workbench._graph.sizes import Shape
from workbench._values import overridden

if TYPE_CHECKING:
    from workbench._training.network import Network


def _checked_layers(name: str, layers: object) -> tuple[Layer, ...]:
    if isinstance(layers, Sequential):
        return (layers,)
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"{name} ({layers!r}) must be a list of layers")
    checked = tuple(layers)
    for position, layer in enumerate(checked):
        if isinstance(layer, type) and issubclass(layer, Layer):
            raise TypeError(f"{name}[{position}] must be a layer, not its class: write {layer.__name__}(...)")
        if not isinstance(layer, Layer) or type(layer)._stem == Layer._stem:
            raise TypeError(f"{name}[{position}] ({layer!r}) must be one of the layers in workbench.nn")
        if replaced := [method for method in overridden(layer) if not method.startswith("_")]:
            raise TypeError(
                f"{name}[{position}] ({layer!r}) overrides {replaced[0]}, which a model never calls; "
                "it can hold only the layers in workbench.nn"
            )
    return checked


def _shape_after(layers: Sequence[Layer], shape: Shape) -> Shape:
    for layer in layers:
        shape = layer.output_shape(shape)
    return shape


def summed_shape(main: Shape, shortcut: Shape) -> Shape:
    if main != shortcut:
        raise ValueError(f"the layers give shape {main} and the shortcut {shortcut}; to be added they must be equal")
    return main


@dataclass(frozen=True, repr=False)
class Sequential(Layer):
    """Layers applied one after another.

    >>> from workbench.nn import Dense, Flatten
    >>> Sequential([Flatten(), Dense(10)]).build((28, 28, 1)).params["dense_1"].get_2d(0).shape
    (10, 784)
    """

    layers: Sequence[Layer]

    _stem = "sequential"

    def _check(self) -> None:
        self._set(layers=_checked_layers("layers", self.layers))
        if not self.layers:
            raise ValueError("layers ([]) must hold at least one layer")

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Sequential({list(self.layers)}{name})"

    def _output_shape(self, input_shape: Shape) -> Shape:
        return _shape_after(self.layers, input_shape)

    def build(self, input_shape: Sequence[int], *, seed: int = 0) -> "Network":
        """A network with freshly drawn weights, for samples of `input_shape` (without the batch)."""
        from workbench._graph.graph import Graph, initial_params
        from workbench._training.network import Network

        graph = Graph(self, input_shape)
        return Network(graph, initial_params(graph, whole_number("seed", seed)))


@dataclass(frozen=True, repr=False)
class Residual(Layer):
    """`layers(x) + shortcut(x)`. An empty shortcut passes x through."""

    layers: Sequence[Layer]
    _: KW_ONLY
    shortcut: Sequence[Layer] = ()

    _stem = "residual"

    def _check(self) -> None:
        self._set(layers=_checked_layers("layers", self.layers), shortcut=_checked_layers("shortcut", self.shortcut))

    def __repr__(self) -> str:
        shortcut = f", shortcut={list(self.shortcut)}" if self.shortcut else ""
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Residual({list(self.layers)}{shortcut}{name})"

    def _output_shape(self, input_shape: Shape) -> Shape:
        return summed_shape(_shape_after(self.layers, input_shape), _shape_after(self.shortcut, input_shape))
