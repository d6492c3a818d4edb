"""The containers, which are layers made of layers, and the conversions between them and graphs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from workbench._checks import whole_number
from workbench._graph.graph import Graph
from workbench._graph.node import Layer, Node, Op, stem_of
from workbench._graph.parameters import initial_params
from workbench._graph.shapes import Shape
from workbench._graph.store import Params, ParamStore
from workbench._notices import free_name
from workbench._ops.merge import Add, Join, Multiply, broadcast_shape, concatenated_shape, summed_shape
from workbench._values import overridden

if TYPE_CHECKING:
    from workbench._network.network import Network


def _checked_layers(name: str, layers: object) -> tuple[Layer, ...]:
    if isinstance(layers, Sequential):
        return (layers,)
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"{name} ({layers!r}) must be a list of layers")
    checked = tuple(layers)
    for position, layer in enumerate(checked):
        if isinstance(layer, type) and issubclass(layer, Layer):
            raise TypeError(f"{name}[{position}] must be a layer, not its class: write {layer.__name__}(...)")
        if not isinstance(layer, Op | Sequential | Branching):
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


@dataclass(frozen=True, repr=False)
class Sequential(Layer):
    """A model, or a part of one, whose layers are applied one after another.

    Args:
        layers: A list of layers, which may hold further `Sequential` layers.
        name: An optional name for the model. It does not change the names of its layers.

    Raises:
        TypeError: If an entry is not a layer from `workbench.nn`.
        ValueError: If the list is empty.

    Example:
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
        return f"Sequential({list(self.layers)}{_name_argument(self)})"

    def _output_shape(self, input_shape: Shape) -> Shape:
        return _shape_after(self.layers, input_shape)

    def build(self, input_shape: Sequence[int], *, seed: int = 0) -> "Network":
        """Make a network of this model, with random initial weights.

        Args:
            input_shape: The shape of one sample, without the batch and with the channels last.
            seed: The seed of the weights. An `Experiment` with the same seed starts from the same weights.

        Returns:
            A new, untrained `Network`.

        Raises:
            TypeError: If a size or the seed is not an integer.
            ValueError: If a layer does not fit its input, two layers have the same name, or the weights would not fit
                in memory.
        """
        from workbench._network.network import Network

        graph = build_graph(self, input_shape)
        return Network(graph, initial_params(graph, whole_number("seed", seed)))


class Branching(Layer):
    """Lists of layers that all read its input, and an op that merges what they give."""

    def _branches(self) -> Sequence[Sequence[Layer]]:
        raise NotImplementedError

    def _merge_op(self) -> Op:
        raise NotImplementedError


def _branches_of(layer: Layer) -> Sequence[Sequence[Layer]]:
    return layer._branches() if isinstance(layer, Branching) else ()  # noqa: SLF001


def _name_argument(layer: Layer) -> str:
    return "" if layer.name is None else f", name={layer.name!r}"


@dataclass(frozen=True, repr=False)
class Residual(Branching):
    """A residual block, which gives `layers(x) + shortcut(x)`.

    The two paths must give the same shape.

    Args:
        layers: The list of layers on the main path.
        shortcut: The list of layers on the shortcut. An empty list passes x through.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an entry is not a layer from `workbench.nn`.
    """

    layers: Sequence[Layer]
    _: KW_ONLY
    shortcut: Sequence[Layer] = ()

    _stem = "residual"

    def _check(self) -> None:
        self._set(layers=_checked_layers("layers", self.layers), shortcut=_checked_layers("shortcut", self.shortcut))

    def __repr__(self) -> str:
        shortcut = f", shortcut={list(self.shortcut)}" if self.shortcut else ""
        return f"Residual({list(self.layers)}{shortcut}{_name_argument(self)})"

    def _branches(self) -> Sequence[Sequence[Layer]]:
        return self.layers, self.shortcut

    def _merge_op(self) -> Op:
        return Add(name=self.name)

    def _output_shape(self, input_shape: Shape) -> Shape:
        return summed_shape(_shape_after(self.layers, input_shape), _shape_after(self.shortcut, input_shape))


@dataclass(frozen=True, repr=False)
class Concat(Branching):
    """A block that applies several branches to the same input, and joins their outputs along the channels.

    The branches must give the same spatial shape.

    Args:
        branches: A list of branches, each of which is a list of layers. An empty branch gives the input itself.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an entry is not a layer from `workbench.nn`.
        ValueError: If there is no branch.

    Example:
        >>> from workbench.nn import Conv
        >>> Concat([[], [Conv(4, 1)], [Conv(8, 3, padding=1)]]).output_shape((6, 6, 3))
        (6, 6, 15)
    """

    branches: Sequence[Sequence[Layer]]

    _stem = "concat"

    def _check(self) -> None:
        if isinstance(self.branches, str) or not isinstance(self.branches, Iterable):
            raise TypeError(f"branches ({self.branches!r}) must be a list of lists of layers")
        self._set(branches=tuple(_checked_layers(f"branches[{n}]", branch) for n, branch in enumerate(self.branches)))
        if not self.branches:
            raise ValueError("branches ([]) must hold at least one branch")

    def __repr__(self) -> str:
        return f"Concat({list(map(list, self.branches))}{_name_argument(self)})"

    def _branches(self) -> Sequence[Sequence[Layer]]:
        return self.branches

    def _merge_op(self) -> Op:
        return Join(name=self.name)

    def _output_shape(self, input_shape: Shape) -> Shape:
        return concatenated_shape([_shape_after(branch, input_shape) for branch in self.branches])


@dataclass(frozen=True, repr=False)
class Gate(Branching):
    """A block that gives `x * layers(x)`, as squeeze-and-excitation does.

    An axis of size 1 is repeated to fit, and so are spatial axes that `layers` has flattened away.

    Args:
        layers: The list of layers that computes the factors.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an entry is not a layer from `workbench.nn`.

    Example:
        >>> from workbench.nn import AdaptiveAvgPool, Dense, Flatten, Sigmoid
        >>> Gate([AdaptiveAvgPool(1), Flatten(), Dense(8), Sigmoid()]).output_shape((6, 6, 8))
        (6, 6, 8)
    """

    layers: Sequence[Layer]

    _stem = "gate"

    def _check(self) -> None:
        self._set(layers=_checked_layers("layers", self.layers))

    def __repr__(self) -> str:
        return f"Gate({list(self.layers)}{_name_argument(self)})"

    def _branches(self) -> Sequence[Sequence[Layer]]:
        return (), self.layers

    def _merge_op(self) -> Op:
        return Multiply(name=self.name)

    def _output_shape(self, input_shape: Shape) -> Shape:
        return broadcast_shape(input_shape, _shape_after(self.layers, input_shape))


def _given_names(layers: Sequence[Layer]) -> Iterator[str]:
    for layer in layers:
        for branch in _branches_of(layer):
            yield from _given_names(branch)
        if isinstance(layer, Sequential):
            yield from _given_names(layer.layers)
        elif layer.name is not None:
            yield layer.name


class _Namer:
    def __init__(self, model: Sequential) -> None:
        self._given = Counter(_given_names(model.layers))
        self._numbers: Counter[str] = Counter()
        for name, count in self._given.items():
            if count > 1:
                raise ValueError(f"name ({name!r}) must be unique in a model, but {count} layers have it")

    def name(self, layer: Layer) -> str:
        """The layer's own name, or a default. The nth layer of a kind gets n, so naming one layer renames no other."""
        stem = stem_of(layer)
        self._numbers[stem] += 1
        if layer.name is not None:
            return layer.name
        while (name := f"{stem}_{self._numbers[stem]}") in self._given:
            self._numbers[stem] += 1
        return name


def build_graph(model: Sequential, input_shape: Sequence[int]) -> Graph:
    """The graph that a model stands for. Branches come in order, and then the op that merges them."""
    first = Node.input(input_shape)
    namer = _Namer(model)
    nodes = []

    def add_layers(layers: Sequence[Layer], x: Node) -> Node:
        for layer in layers:
            if isinstance(layer, Sequential):
                x = add_layers(layer.layers, x)
                continue
            name = namer.name(layer)
            if isinstance(layer, Branching):
                branch_outputs = [add_layers(branch, x) for branch in _branches_of(layer)]
                x = Node(name, layer._merge_op(), branch_outputs)  # noqa: SLF001
            else:
                x = Node(name, cast(Op, layer), [x])
            nodes.append(x)
        return x

    add_layers(model.layers, first)
    return Graph(first, nodes, model)


def with_ops_of(model: Sequential, graph: Graph) -> Sequential:
    """The model, with each layer as it is in a changed copy of the graph that it stands for."""
    ops = (node.op for node in graph.nodes if len(node.inputs) == 1 and not isinstance(node.op, Join))

    def rebuilt(layer: Any) -> Any:
        if isinstance(layer, tuple):
            return tuple(map(rebuilt, layer))
        if isinstance(layer, Op):
            return next(ops)
        parts = [name for name in ("layers", "shortcut", "branches") if hasattr(layer, name)]
        return replace(layer, **{name: rebuilt(getattr(layer, name)) for name in parts})

    return cast(Sequential, rebuilt(model))


def with_sequential_source(graph: Graph, name: str | None = None) -> Graph:
    """The same graph with a Sequential of that name as its `source`, if that and Residuals can express it."""
    if any(len(node.inputs) > 1 and not isinstance(node.op, Add) for node in graph.nodes):
        return graph

    def topology(graph: Graph) -> list[tuple[str, ...]]:
        return [(node.name, *(earlier.name for earlier in node.inputs)) for node in graph.nodes]

    for name_all in (False, True):  # Default names are left out where they come out as they are.
        with suppress(KeyError, ValueError):
            rebuilt_graph = build_graph(Sequential(_nested_layers(graph, name_all), name=name), graph.input_shape)
            if topology(rebuilt_graph) == topology(graph):
                return rebuilt_graph
    return graph


def with_last(graph: Graph, params: Params, name: str, op: Op, store: ParamStore) -> tuple[Graph, Params]:
    """The model with one more node at its end, under that name or a free one like it."""
    name = free_name(name, graph.readers.__contains__)
    node = Node(name, replace(op, name=name), [graph.output])
    return _with_nodes(graph, (*graph.nodes, node)), params | {name: store}


def without_last(graph: Graph, params: Params) -> tuple[Graph, Params]:
    return _with_nodes(graph, graph.nodes[:-1]), {node.name: params[node.name] for node in graph.nodes[:-1]}


def _with_nodes(graph: Graph, nodes: tuple[Node, ...]) -> Graph:
    return with_sequential_source(Graph(graph.input, nodes), getattr(graph.source, "name", None))


def _nested_layers(graph: Graph, name_all: bool) -> list[Layer]:
    """The graph as layers and Residuals. Raises KeyError where branches cross, as a layer can be in only one."""
    unplaced: dict[Node, Layer] = {}

    def extended(node: Node, paths: list[list[Node]]) -> list[Node]:
        layer: Layer = replace(node.op, name=node.name) if name_all else node.op
        fork = sum(len(set(steps)) == 1 for steps in zip(*paths, strict=False))
        if isinstance(layer, Add):
            main, shortcut = ([unplaced.pop(step) for step in path[fork:]] for path in paths)
            layer = Residual(main, shortcut=shortcut, name=layer.name)
        unplaced[node] = layer
        return [*paths[0][:fork], node]

    return [unplaced.pop(node) for node in graph.propagate(list[Node](), extended)[graph.output.name]]
