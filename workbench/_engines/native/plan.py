"""A plan: the phases of kernel calls that carry one batch forward through a network, and its gradient back."""

import math
from collections.abc import Callable, Sequence
from functools import singledispatch

from workbench._engines.native.packed import Floats
from workbench._engines.native.parameters import Key, Parameters
from workbench._engines.native.tiles import Feed, Tiles, tile_count
from workbench._engines.native.wiring import MOST_CHANNELS, wiring_of
from workbench._graph.graph import Graph, Node, walk
from workbench._graph.node import Layer
from workbench._graph.sizes import Shape
from workbench._graph.store import Buffer
from workbench._kernels.buffers import Scratch, zeros
from workbench._kernels.processor import LANES, ROW_BYTES
from workbench._kernels.program import Call
from workbench._memory import check_fits

Backward = Callable[[Tiles, bool], Tiles]
"""Given the output's gradient and whether the input's is wanted, emits calls and returns the input's gradient.
If that is not wanted, what it returns means nothing."""

_BYTES_PER_PARAMETER = 48
_BYTES_PER_TAP = 32
_MOST_WEIGHTS = 2**31 - 2**28  # leaves room for the padding of rows
_MOST_TRAINED = 2**32  # a cut tells weights apart by 32 bits


@singledispatch
def lower(layer: Layer, node: Node, x: Tiles, plan: "Plan") -> tuple[Tiles, Backward]:
    """Emit a layer's forward calls. Each kind of layer registers its own, in `lowering`."""
    raise TypeError(f"layer {node.name!r} ({layer!r}) has no kernels")


def tile_bytes(graph: Graph) -> int:
    """What one tile needs for every layer's output and table of addresses."""
    rows = math.prod(graph.input_shape) + sum(math.prod(node.output_shape) for node in graph.walk())
    wirings = [wiring_of(node) for node in graph.weighted]
    return ROW_BYTES * rows + _BYTES_PER_TAP * sum(wiring.taps * wiring.output_positions for wiring in wirings)


def check_size(graph: Graph, batch: int, *, training: bool) -> None:
    """Refuse a model that is too large for the machine's memory, or for the kernels' 32-bit tables."""
    needed = tile_count(batch) * tile_bytes(graph) * (1 + training) + _BYTES_PER_PARAMETER * graph.parameter_count
    advice = "use a smaller batch or model" if batch > LANES else "use a smaller input or model"
    check_fits(needed, f"the buffers of this model, at a batch of {batch:,},", advice=advice)
    wirings = {node.name: wiring_of(node) for node in graph.weighted}
    for name, wiring in wirings.items():
        for what, count, limit in (
            ("inputs or input channels", wiring.channels, MOST_CHANNELS),
            ("outputs or output channels to train", wiring.rows * training, MOST_CHANNELS),
            ("weights", wiring.rows * wiring.columns, _MOST_WEIGHTS),
        ):
            if count > limit:
                raise ValueError(
                    f"layer {name!r} has {count:,} {what}, over the limit of {limit:,}; "
                    "make it narrower, or pool its input first"
                )
    if training and (weights := sum(wiring.rows * wiring.columns for wiring in wirings.values())) > _MOST_TRAINED:
        raise ValueError(f"the model has {weights:,} weights to train, over the limit of {_MOST_TRAINED:,}")


class Plan:
    """With `inspect`, no two layers share a call or a buffer, and `outputs` and `grads` can be read after a run."""

    def __init__(self, parameters: Parameters, feed: Feed, *, training: bool, inspect: bool = False) -> None:
        self.parameters, self.feed = parameters, feed
        self.training, self.inspect = training, inspect
        self.batch, self.tiles = feed.batch, tile_count(feed.batch)
        self.phases: list[list[Call]] = [[feed.call]]
        self.inputs: dict[str, Tiles] = {}
        self.outputs: dict[str, Tiles] = {}
        self.grads: dict[str, Tiles] = {}
        self.parameter_grads: dict[Key, Floats] = {}
        """(shard, capacity), in the parameter's packed order."""
        if inspect:
            feed.tiles.buffer.pinned()
        self.output, backward = self.chain(parameters.graph.nodes, feed.tiles)
        self._backward = [backward] if training else []

    def backward(self, grad: Tiles, wanted: bool) -> Tiles:
        """Emit the backward pass, once. Its closures hold the plan, and would keep every buffer until a collection."""
        return self._backward.pop()(grad, wanted)

    def emit(self, *calls: Call) -> None:
        """Add a phase."""
        self.phases.append(list(calls))

    def buffer(self, shape: Shape) -> Scratch:
        scratch = Scratch(self.tiles * math.prod(shape) * LANES)
        return scratch.pinned() if self.inspect else scratch

    def gradient_of(self, name: str, key: Buffer, shards: int = 1) -> Floats:
        grads = self.parameter_grads[name, key] = zeros(shards, self.parameters.all()[name, key].capacity)
        return grads

    def unpacked_gradient(self, key: Key) -> Floats:
        return self.parameters.all()[key].unpack(self.parameter_grads[key].sum(axis=0))

    def chain(self, nodes: Sequence[Node], x: Tiles) -> tuple[Tiles, Backward]:
        """Lower layers that follow one another."""
        backwards = []
        for node in nodes:
            self.inputs[node.name] = x
            x, backward = lower(node.layer, node, x.shared() if self.inspect else x, self)
            self.outputs[node.name] = x
            backwards.append(backward)

        def chain_backward(grad: Tiles, wanted: bool) -> Tiles:
            for index in reversed(range(len(nodes))):
                self.grads[nodes[index].name] = grad
                needed = wanted or any(node.parameter_shapes for node in walk(nodes[:index]))
                if needed or any(node.parameter_shapes for node in walk([nodes[index]])):
                    grad = backwards[index](grad.shared() if self.inspect else grad, needed)
            return grad

        return x, chain_backward
