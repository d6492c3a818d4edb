"""Layers, which users write; ops, which are layers with a defined result; and the nodes of a graph.

Layers are public, so what they know is in underscored methods. Only `_graph` calls those.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import as_unicode, prefix_errors
from workbench._graph.shapes import Shape, SlidingAxis, SpreadingAxis, checked_shape
from workbench._graph.store import Bools, Buffer, Doubles, ParamStore
from workbench._values import Value

Units = NDArray[np.intp]


@dataclass(frozen=True, repr=False)
class Layer(Value):
    """The base class of all layers.

    A layer is a description that cannot be changed and holds no weights. Layers compare by value, and a layer's `repr`
    rebuilds it. You cannot add new kinds: a subclass acts, and is saved, as the layer that it extends. For layers of
    your own, use an `interop.TorchModel`.

    Args:
        name: The layer's name, which must be unique in its model. With None, the layer is named by its kind and its
            position: the second `Dense` is `dense_2`, and the first `BatchNorm` is `batch_norm_1`.

    Raises:
        TypeError: If `name` is not a string or None.
        ValueError: If `name` is empty or is not valid Unicode.
    """

    name: str | None = field(default=None, kw_only=True)

    _stem: ClassVar[str] = "layer"

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name ({self.name!r}) must be a string")
        if self.name == "":
            raise ValueError("name ('') must not be empty")
        if self.name is not None and as_unicode(self.name) != self.name:
            raise ValueError(
                f"name ({self.name!r}) must be valid Unicode, but holds a lone surrogate, "
                "as a file name in another encoding does"
            )
        self._check()

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """Compute the shape of one sample's output.

        Args:
            input_shape: The shape of one sample's input, without the batch and with the channels last.

        Returns:
            The output's shape, without the batch.

        Raises:
            TypeError: If a size is not an integer.
            ValueError: If the layer cannot take an input of that shape.
        """
        shape = checked_shape("input_shape", input_shape)
        with prefix_errors(self):
            return self._output_shape(shape)

    def _check(self) -> None:
        pass

    def _output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def stem_of(layer: Layer) -> str:
    """The prefix of the layer's default names, such as "dense"."""
    return layer._stem


class Ties:
    """What a channel rule works with: numbered channels, and the ties between those that stay or go together."""

    def __init__(self) -> None:
        self.count = 0
        self.pairs: list[tuple[Units, Units]] = []
        self.pinned: list[Units] = []

    def new(self, channels: int) -> Units:
        """Number that many new channels."""
        self.count += channels
        return np.arange(self.count - channels, self.count)

    def tie(self, first: Units, second: Units) -> None:
        """Tie each of `first` to its counterpart in `second`, so that neither is removed alone."""
        self.pairs.append((first, second))

    def pin(self, channels: Units) -> Units:
        """Mark the channels as never to be removed, and return them."""
        self.pinned.append(channels)
        return channels


class KeptChannels(NamedTuple):
    """The channels around a node that compaction keeps, and the node's inputs as `Op._constants` found them."""

    inputs: Sequence[Bools]
    outputs: Bools
    known: Sequence[Doubles]


class Op(Layer):
    """A layer that is one node of a graph. It must give its output shape and reference; all other defaults are safe."""

    _arity: ClassVar[int | None] = 1
    """The number of inputs that the op takes; None for any number."""
    _learns: ClassVar[bool] = True
    """Whether training changes the op's parameters, if it has any."""

    def _output_shape(self, input_shape: Shape) -> Shape:
        raise NotImplementedError(f"{type(self).__name__} does not say what shape it gives")

    def _joined_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """The output's shape, given the shapes of any number of inputs."""
        return self._output_shape(*input_shapes)

    def _reference(self, node: "Node", store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        """A batch's output in inference mode, in plain NumPy."""
        raise NotImplementedError(f"layer {node.name!r}: {type(self).__name__} has no NumPy reference")

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        """The shape of each parameter. `WEIGHTS` with a `MASK` can be pruned, and are (out, *kernel, in / groups)."""
        return {}

    def _initial(self, node: "Node", key: Buffer, rng: np.random.Generator) -> NDArray[Any]:
        raise NotImplementedError(f"layer {node.name!r}: {type(self).__name__} has no initial {key.name}")

    def _axes(self, input_shape: Shape) -> Sequence[SlidingAxis]:
        """The geometry of the op's sliding window along each spatial axis, if it has one."""
        return ()

    def _channels(self, node: "Node", ties: Ties, inputs: Sequence[Units]) -> Units:
        """The channel rule: the output's channels, given the inputs'. Without one, none of them is ever removed."""
        ties.pin(np.concatenate(inputs))
        return ties.pin(ties.new(node.output_shape[-1]))

    def _constants(self, node: "Node", store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        """The output for one sample, in which NaN stands for any value that depends on the model's input."""
        return np.full((1, *node.output_shape), np.nan)

    def _reads(self, node: "Node", store: ParamStore, known: Sequence[Doubles]) -> Bools:
        """For a masked op, which inputs of its group each output needs once constants are folded into the bias."""
        raise NotImplementedError(f"layer {node.name!r}: {type(self).__name__} does not say what its weights read")

    def _needs(self, node: "Node", store: ParamStore, needed: Bools) -> list[Bools]:
        """For each input, a mask of the values that can affect the `needed` outputs of a sample. Masks broadcast."""
        return [np.asarray(needed.any())] * len(node.inputs)

    def _narrowed(self, node: "Node", store: ParamStore, kept: KeptChannels) -> tuple["Op", ParamStore]:
        """The op and its parameters with only the kept channels."""
        if node.parameter_shapes and not all(mask.all() for mask in (*kept.inputs, kept.outputs)):
            raise NotImplementedError(f"layer {node.name!r}: {type(self).__name__} cannot narrow its parameters")
        return self, kept_rows(node, store, slice(None))


class Channelwise(Op):
    """An op in which each output channel comes from that channel of its inputs alone, as does each parameter."""

    def _output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def _channels(self, node: "Node", ties: Ties, inputs: Sequence[Units]) -> Units:
        for other in inputs[1:]:
            ties.tie(inputs[0], other)
        return inputs[0]

    def _needs(self, node: "Node", store: ParamStore, needed: Bools) -> list[Bools]:
        return [needed] * len(node.inputs)

    def _narrowed(self, node: "Node", store: ParamStore, kept: KeptChannels) -> tuple[Op, ParamStore]:
        return self, kept_rows(node, store, kept.outputs)


@dataclass(frozen=True, repr=False)
class Input(Op):
    """The op of a graph's first node, which gives the samples."""

    shape: Shape
    _arity = 0

    def _joined_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return self.shape


class Node:
    """One step of a graph: `op` applied to the outputs of `inputs`, which are earlier nodes."""

    def __init__(self, name: str, op: Op, inputs: Sequence["Node"]) -> None:
        self.name = name
        self.op = op
        self.inputs = tuple(inputs)
        if op._arity not in (None, len(inputs)):
            raise ValueError(f"layer {name!r}, {op!r}, takes {op._arity} inputs, but is given {len(inputs)}")
        with prefix_errors(f"layer {name!r}, {op!r}" if len(inputs) == 1 else f"layer {name!r}"):
            self.output_shape: Shape = op._joined_shape([source.output_shape for source in inputs])
        self.input_shape = inputs[0].output_shape if inputs else self.output_shape
        """The shape of the node's first input."""
        self.parameter_shapes = op._parameter_shapes(self.input_shape)
        """The shapes of the node's parameters: all its buffers but outputs and gradients."""
        self.axes = tuple(op._axes(self.input_shape))

    @classmethod
    def input(cls, shape: Sequence[int]) -> "Node":
        """The first node of a graph. No layer can have its name."""
        return cls("", Input(checked_shape("input_shape", shape)), ())

    def with_inputs(self, inputs: Sequence["Node"]) -> "Node":
        """A copy of the node that reads other nodes of the same shapes."""
        node = copy.copy(self)
        node.inputs = tuple(inputs)
        return node

    @property
    def weight_count(self) -> int:
        """The number of weights that can be pruned."""
        return math.prod(self.parameter_shapes.get(Buffer.MASK, (0,)))

    @property
    def positions(self) -> int:
        return math.prod(self.output_shape[:-1])

    @property
    def weight_uses(self) -> int:
        """How often each weight is multiplied for one sample."""
        return math.prod(axis.size if isinstance(axis, SpreadingAxis) else axis.outputs for axis in self.axes)

    @property
    def learns(self) -> bool:
        return self.op._learns and bool(self.parameter_shapes)

    @property
    def groups(self) -> int:
        return self.input_shape[-1] // self.parameter_shapes.get(Buffer.MASK, self.input_shape)[-1]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input_shape[-1] > 1


def kept_rows(node: Node, store: ParamStore, rows: Bools | slice) -> ParamStore:
    """A new store with those rows of each of the node's parameters."""
    narrowed = ParamStore()
    for key in node.parameter_shapes:
        narrowed[key] = np.array(store[key][rows])
    return narrowed
