"""The stages of a depthwise convolution."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import MOST_SHARDS, Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Floats
from workbench._kernels.matmul import depthwise
from workbench._kernels.runtime.buffers import Scratch


def is_depthwise(geometry: ConvGeometry) -> bool:
    return 1 < geometry.groups == geometry.channels == geometry.rows and geometry.taps <= depthwise.MOST_TAPS


@lru_cache(maxsize=64)
def _links(geometry: ConvGeometry, *, reverse: bool) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    sources = (geometry.backward if reverse else geometry.forward).positions
    positions, taps = np.nonzero(sources != OUTSIDE)
    starts = positions.searchsorted(np.arange(len(sources) + 1))
    return starts.astype(np.int32), np.column_stack([taps, sources[positions, taps]]).astype(np.int32)


def _arguments(
    plan: BatchPlan, matrix: Matrix, x: Scratch, y: Scratch, *, reverse: bool = False
) -> depthwise.Depthwise:
    geometry = matrix.geometry
    link_starts, links = _links(geometry, reverse=reverse)
    x_positions = geometry.output_positions if reverse else geometry.input_positions
    entries: Fields = {name: matrix.gradient()[name] for name in ("starts", "tap_of")}
    band = {"sites": plan.tiles * (len(link_starts) - 1), "channels": geometry.channels}
    return depthwise.Depthwise(
        x, x_positions, y, geometry.taps, link_starts, links, values=matrix.values, **entries, **band
    )


def _cycles(arguments: depthwise.Depthwise) -> float:
    return arguments.sites * arguments.channels * (10 + 5 * arguments.taps)


def _emit_product(plan: BatchPlan, arguments: depthwise.Depthwise) -> Tiles:
    reads = ("x", "relu_output")
    stage = Stage(depthwise.depthwise, arguments, _cycles(arguments), reads=reads, writes="y", whole_tiles=True)
    plan.emit(stage)
    return Tiles.written_by(stage, arguments.y)


def emit_depthwise(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> Tiles:
    return _emit_product(plan, _arguments(plan, matrix, x.buffer, plan.buffer(node.output_shape))._replace(bias=bias))


def depthwise_backward(plan: BatchPlan, node: Node, x: Tiles, grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
    matrix = plan.parameters.matrices[node.name]
    if plan.trains(node):
        shards = min(plan.tiles, MOST_SHARDS)
        arguments = _arguments(plan, matrix, x.buffer, grad.buffer)._replace(**plan.gradient_fields(node, shards))
        kernel = depthwise.depthwise_weight_gradient
        plan.emit(Stage(kernel, arguments, _cycles(arguments), reads=("x", "y"), whole_tiles=True, shards=shards))
    if not needs_input_grad:
        return []
    return [_emit_product(plan, _arguments(plan, matrix, grad.buffer, plan.buffer(node.input_shape), reverse=True))]
