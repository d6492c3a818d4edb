"""A plan: the phases of kernel calls that carry one batch forward through a network, and its gradient back."""

import math
import operator
from collections.abc import Callable, Collection
from functools import reduce
from itertools import combinations, permutations
from typing import Any, NamedTuple

from workbench._engines.native.banding import in_bands
from workbench._engines.native.geometry import MOST_CHANNELS, geometry_of
from workbench._engines.native.parameters import Parameters
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import BatchLoader, Tiles, tile_count
from workbench._graph.graph import Graph, Rules
from workbench._graph.node import Node
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Floats, Key
from workbench._kernels.layers.elementwise import Spread, Sum, add, spread
from workbench._kernels.layers.norm import norm_gradient
from workbench._kernels.runtime.buffers import Scratch, zeros
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, Phase
from workbench._memory import check_fits

Backward = Callable[[Tiles, bool], list[Tiles]]
"""Takes the output's gradient and whether any input needs one. It emits calls, and returns the inputs' gradients."""
Lowered = tuple[Tiles, Backward]

NATIVE = Rules[Lowered]("native")
"""The rules in `lowering`. A rule takes (op, node, plan, *inputs), and emits the forward calls."""

_BYTES_PER_PARAMETER = 48
_BYTES_PER_TAP = 32
_MOST_WEIGHTS = 2**31 - 2**28  # leaves room for the padding of rows
_MOST_TRAINED = 2**32  # a cut tells weights apart by 32 bits


def identity(x: Tiles) -> Lowered:
    return x, lambda grad, needs_input_grad: [grad]


def is_normed(node: Node, grad: Tiles) -> bool:
    """Whether the gradient of a node's output comes straight from a batch norm."""
    return grad.source_for(norm_gradient, node.output_shape) is not None


def tile_bytes(graph: Graph) -> int:
    """The bytes that one tile needs for every layer's output and indirection table."""
    rows = math.prod(graph.input_shape) + graph.output_count
    geometries = [geometry_of(node) for node in graph.weighted]
    return ROW_BYTES * rows + _BYTES_PER_TAP * sum(geometry.taps * geometry.output_positions for geometry in geometries)


def check_size(graph: Graph, batch: int, *, training: bool) -> None:
    """Refuse a model that is too large for the machine's memory, or for the kernels' 32-bit tables."""
    needed = tile_count(batch) * tile_bytes(graph) * (1 + training) + _BYTES_PER_PARAMETER * graph.parameter_count
    advice = "use a smaller batch or model" if batch > LANES else "use a smaller input or model"
    check_fits(needed, f"the buffers of this model, at a batch of {batch:,},", advice=advice)
    geometries = {node.name: geometry_of(node) for node in graph.weighted}
    for name, geometry in geometries.items():
        for what, count, limit in (
            ("inputs or input channels", geometry.channels, MOST_CHANNELS),
            ("outputs or output channels to train", geometry.rows * training, MOST_CHANNELS),
            ("weights", geometry.rows * geometry.columns, _MOST_WEIGHTS),
        ):
            if count > limit:
                raise ValueError(
                    f"layer {name!r} has {count:,} {what}, over the limit of {limit:,}; "
                    "make it narrower, or pool its input first"
                )
    weights = sum(geometry.rows * geometry.columns for geometry in geometries.values())
    if training and weights > _MOST_TRAINED:
        raise ValueError(f"the model has {weights:,} weights to train, over the limit of {_MOST_TRAINED:,}")


class _Term(NamedTuple):
    """One reader's share of a gradient."""

    grad: Tiles
    passed: int
    """A bit for each node that the gradient has come back through, by the node's position."""


def _lowest_bit(bits: int) -> int:
    return bits & -bits


class BatchPlan:
    """The kernel calls, by phase, for one batch. Creating it emits the forward pass.

    With `inspect`, no two layers share a call or a buffer, and `outputs` and `grads` can be read after a run. The plan
    leaves out `head`, a sigmoid that is fused into the loss.
    """

    def __init__(
        self,
        parameters: Parameters,
        loader: BatchLoader,
        *,
        training: bool,
        inspect: bool = False,
        head: Node | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        self.graph = parameters.graph
        self.parameters = parameters
        self.loader = loader
        self.training = training
        self.inspect = inspect
        self.head = head
        self._frozen = frozen
        self.batch = loader.batch
        self.tiles = tile_count(loader.batch)
        self.phases: list[list[KernelCall]] = [[loader.call], []]
        """The first two also prepare the weights."""
        self.last_phases: tuple[list[KernelCall], list[KernelCall]] = [], []
        """The calls that finish gradients. They come last, so as not to part the stages of two layers."""
        self.grads: dict[str, Tiles] = {}
        self.parameter_grads: dict[Key, Floats] = {}
        """Each parameter's gradient, as (shard, capacity) in its packed order."""
        self.updated_by_rows: dict[Key, dict[str, Any]] = {}
        """The row partition of each matrix whose rows should each stay with one core."""
        if inspect:
            loader.tiles.buffer.pinned()
        self._backwards: dict[str, Backward] = {}
        self.fused: set[str] = set()
        """The nodes that are fused into an earlier one."""
        self.outputs = self.graph.propagate(self._input(), self._forward)
        self.output = self.outputs[self.graph.output.name]

    def trains(self, node: Node) -> bool:
        return node.learns and node.name not in self._frozen

    def is_head(self, node: Node) -> bool:
        return self.head is not None and node.name == self.head.name

    def idle_lanes(self, positions: int) -> dict[str, int]:
        """The arguments that tell a kernel which lanes of an array with that many positions hold no sample."""
        return {"whole_sites": self.batch // LANES * positions, "last_lanes": self.batch % LANES}

    def take_phases(self) -> list[Phase]:
        """Remove the calls that have been emitted, and return them with their stages fused."""
        phases = in_bands(self.phases)
        self.phases = [[], []]
        return [*map(Phase, phases)]

    def _input(self) -> Tiles:
        return self.loader.tiles

    def _forward(self, node: Node, inputs: list[Tiles]) -> Tiles:
        for index, earlier in enumerate(node.inputs):
            if self.inspect or len(self.graph.readers[earlier.name]) > 1:
                inputs[index] = inputs[index].shared()
        output, backward = identity(*inputs) if node.name in self.fused else NATIVE.apply(node, self, *inputs)
        if self.training:
            self._backwards[node.name] = backward
        return output

    def backward(self, grad: Tiles, *, to_input: bool = False) -> None:
        """Emit the backward pass, once. Its closures hold the plan, and would keep every buffer until a collection."""
        graph = self.graph
        backwards = self._backwards
        self._backwards = {}
        is_needed = graph.propagate(to_input, lambda node, inputs: self.trains(node) or any(inputs))
        terms: dict[str, list[_Term]] = {name: [] for name in is_needed} | {graph.output.name: [_Term(grad, 0)]}
        for position, node in reversed(list(enumerate([graph.input, *graph.nodes]))):
            if not is_needed[node.name]:
                continue
            downstream = reduce(operator.or_, (term.passed for term in terms[node.name]), 1 << position)
            grad = self.grads[node.name] = self._total(node, terms[node.name])
            if node.inputs:
                needs_input_grad = any(is_needed[earlier.name] for earlier in node.inputs)
                grads = backwards[node.name](grad.shared() if self.inspect else grad, needs_input_grad)
                for earlier, grad in zip(node.inputs if needs_input_grad else (), grads, strict=needs_input_grad):
                    terms[earlier.name].append(_Term(grad, downstream))
        self.phases += self.last_phases

    def _total(self, node: Node, terms: list[_Term]) -> Tiles:
        """Sum the gradients from a node's readers. The order affects rounding: paths that meet soonest come first."""
        while len(terms) > 1:
            first, second = min(combinations(terms, 2), key=lambda pair: _lowest_bit(pair[0].passed & pair[1].passed))
            total = _Term(self.sum(node.output_shape, first.grad, second.grad), first.passed & second.passed)
            terms = [*(term for term in terms if term is not first and term is not second), total]
        return terms[0].grad

    def spread(self, shape: Shape, **fields: Any) -> Tiles:
        arguments = Spread(self.buffer(shape), math.prod(shape[:-1]), **fields)
        stage = self.emit_rows(spread, arguments, shape, reads=("x",), writes="out", lazy=True)
        return Tiles(arguments.out, source=stage)

    def sum(self, shape: Shape, first: Tiles, second: Tiles) -> Tiles:
        # A gate's input gets one gradient through the product, and one through the average. One stage makes both.
        sources = [source for term in (first, second) if (source := term.source_for(spread, shape))]
        for gated, averaged in permutations(sources, 2):
            if gated["shared"] is gated["centres"] is averaged["gate"] is None:
                return self.spread(shape, x=gated["x"], gate=gated["gate"], shared=averaged["shared"])
        out = self.buffer(shape)
        reads = ("first", "second", "relu_output")
        stage = self.emit_rows(
            add, Sum(first.buffer, second.buffer, out), shape, reads=reads, writes="out", waits_for=reads[:2]
        )
        return Tiles.written_by(stage, out)

    def emit_rows(self, kernel: Kernel[Any], arguments: Any, shape: Shape, **options: Any) -> Stage:
        """Add a stage that does a little work on each row of an array of that shape."""
        sites = self.tiles * math.prod(shape[:-1])
        stage = Stage(
            kernel,
            arguments._replace(sites=sites, channels=shape[-1]),
            12 * sites * shape[-1],
            in_place=True,
            **options,
        )
        self.emit(stage)
        return stage

    def emit_elementwise(self, kernel: Kernel[Any], arguments: Any) -> KernelCall:
        """Add a phase with an elementwise kernel over `arguments.size` values."""
        call = KernelCall.split(kernel, arguments, cycles=arguments.size / 2, most=arguments.size // LANES)
        self.emit(call)
        return call

    def emit(self, *calls: KernelCall) -> None:
        """Add a phase."""
        self.phases.append(list(calls))

    def buffer(self, shape: Shape) -> Scratch:
        scratch = Scratch(self.tiles * math.prod(shape) * LANES)
        return scratch.pinned() if self.inspect else scratch

    def allocate_gradient(self, name: str, key: Buffer, shards: int = 1) -> Floats:
        """Allocate the gradient of a parameter, which the optimizer will then update."""
        grads = self.parameter_grads[name, key] = zeros(shards, self.parameters.all()[name, key].capacity)
        return grads

    def bias_fields(self, node: Node, grad: Tiles, shards: int) -> dict[str, Any]:
        """Allocate the gradient of a layer's bias, and return the arguments of the kernel that sums it, if one must."""
        if Buffer.BIAS in node.parameter_shapes:
            is_zero = is_normed(node, grad)  # A batch norm subtracts any bias again.
            bias = self.allocate_gradient(node.name, Buffer.BIAS, 1 if is_zero else shards)
            if not is_zero:
                return {"bias_grads": bias, "bias_shard_bytes": bias[0].nbytes}
        return {"bias_grads": None, "bias_shard_bytes": 0}

    def gradient_fields(self, node: Node, grad: Tiles, shards: int) -> dict[str, Any]:
        """Allocate the gradients of a layer's weights and bias, and return them as a kernel's arguments."""
        grads = self.allocate_gradient(node.name, Buffer.WEIGHTS, shards)
        return {"grads": grads, "shard_bytes": grads[0].nbytes} | self.bias_fields(node, grad, shards)

    def unpacked_gradient(self, key: Key) -> Floats:
        packed = self.parameters.all()[key]
        grads = self.parameter_grads[key].sum(axis=0)
        if packed.flat is not None:
            grads[packed.flat < 0] = 0
        return packed.unpack(grads)
