"""A model laid out for one input shape: every layer with its name and shapes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from workbench._forking import cached_property
from workbench._graph.node import Layer, Weighted, blaming
from workbench._graph.sizes import Shape, checked_shape
from workbench._graph.store import Buffer, ParamStore
from workbench._memory import check_fits
from workbench._ops.containers import Residual, Sequential, summed_shape

Params = dict[str, ParamStore]
GRADIENT_OF = {Buffer.WEIGHTS: Buffer.WEIGHTS_GRAD, Buffer.BIAS: Buffer.BIAS_GRAD}


@dataclass(frozen=True)
class Node:
    name: str
    layer: Layer
    input_shape: Shape
    output_shape: Shape
    branches: tuple[tuple["Node", ...], ...] = ()
    """A Residual's layers, then its shortcut."""

    @cached_property
    def parameter_shapes(self) -> dict[Buffer, Shape]:
        """The buffers that define the layer: all but outputs and gradients."""
        return self.layer._parameter_shapes(self.input_shape)

    @property
    def positions(self) -> int:
        """How often each weight is used for one sample."""
        return math.prod(self.output_shape[:-1])


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        for branch in node.branches:
            yield from walk(branch)
        yield node


def _given_names(layers: Sequence[Layer]) -> Iterator[str]:
    for layer in layers:
        if isinstance(layer, Sequential | Residual):
            yield from _given_names(layer.layers)
        if isinstance(layer, Residual):
            yield from _given_names(layer.shortcut)
        if layer.name is not None and not isinstance(layer, Sequential):
            yield layer.name


class _Namer:
    def __init__(self, model: Sequential) -> None:
        self._given = Counter(_given_names(model.layers))
        self._numbers: Counter[str] = Counter()
        for name, count in self._given.items():
            if count > 1:
                raise ValueError(f"name ({name!r}) must be unique in a model, but {count} layers have it")

    def name(self, layer: Layer) -> str:
        """The nth layer of a kind gets number n, so that naming one layer renames no other."""
        self._numbers[layer._stem] += 1
        if layer.name is not None:
            return layer.name
        while (name := f"{layer._stem}_{self._numbers[layer._stem]}") in self._given:
            self._numbers[layer._stem] += 1
        return name


def _lay_out(layers: Sequence[Layer], shape: Shape, namer: _Namer) -> tuple[Node, ...]:
    nodes: list[Node] = []
    for layer in layers:
        if isinstance(layer, Sequential):
            nodes += _lay_out(layer.layers, shape, namer)
        elif isinstance(layer, Residual):
            name = namer.name(layer)
            branches = (_lay_out(layer.layers, shape, namer), _lay_out(layer.shortcut, shape, namer))
            with blaming(f"layer {name!r}"):
                output_shape = summed_shape(*(branch[-1].output_shape if branch else shape for branch in branches))
            nodes.append(Node(name, layer, shape, output_shape, branches))
        else:
            name = namer.name(layer)
            with blaming(f"layer {name!r}, {layer!r}"):
                nodes.append(Node(name, layer, shape, layer._output_shape(shape)))
        shape = nodes[-1].output_shape
    return tuple(nodes)


class Graph:
    """`nodes` is the top level, with nested Sequentials flattened; `weighted` is every Dense and Conv."""

    def __init__(self, model: Sequential, input_shape: Sequence[int]) -> None:
        self.model = model
        self.input_shape = checked_shape("input_shape", input_shape)
        self.nodes = _lay_out(model.layers, self.input_shape, _Namer(model))
        self.output_shape = self.nodes[-1].output_shape
        self._by_name = {node.name: node for node in walk(self.nodes)}
        self.weighted = tuple(node for node in self.walk() if isinstance(node.layer, Weighted))

    def walk(self) -> Iterator[Node]:
        """Every node in running order: a Residual comes after its branches."""
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    @property
    def parameter_count(self) -> int:
        shapes = (node.parameter_shapes for node in self.walk())
        return sum(math.prod(shape[key]) for shape in shapes for key in GRADIENT_OF if key in shape)


def check_shapes(graph: Graph, params: Mapping[str, ParamStore]) -> None:
    """Users may put any array into a store."""
    for node in graph.walk():
        for key, shape in node.parameter_shapes.items():
            array = params[node.name].get(key) if node.name in params else None
            if array is None or array.shape != shape:
                found = "is missing" if array is None else f"has shape {array.shape}"
                raise ValueError(f"{key.name} of layer {node.name!r} must have shape {shape}, but {found}")


def add_working_buffers(node: Node, store: ParamStore) -> ParamStore:
    """Give a store of parameters the output and gradient buffers that it lacks."""
    for key in (Buffer.OUTPUT, Buffer.NEURON_GRAD):
        if key not in store:
            store[key] = np.zeros((1, *node.output_shape), np.float32)
    for key, gradient in GRADIENT_OF.items():
        if key in node.parameter_shapes and gradient not in store:
            store[gradient] = np.zeros(node.parameter_shapes[key], np.float32)
    return store


def initial_params(graph: Graph, seed: int) -> Params:
    outputs = sum(math.prod(node.output_shape) for node in graph.walk())
    check_fits(9 * graph.parameter_count + 8 * outputs, f"a network of {graph.parameter_count:,} parameters")
    rng = np.random.default_rng(seed)
    params = {}
    for node in graph.walk():
        store = ParamStore()
        for key in node.parameter_shapes:
            store[key] = node.layer._initial(key, node.input_shape, rng)
        params[node.name] = add_working_buffers(node, store)
    return params
