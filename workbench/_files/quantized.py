"""A quantized network as JSON and arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._data.tables.encoder import Encoder
from workbench._data.task_spec import TaskSpec
from workbench._files import container
from workbench._files.container import Arrays, take
from workbench._files.migrations import abridged
from workbench._files.network import Description, packed_mask, unpacked_mask
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.activations import Activation
from workbench._ops.dropout import Dropout
from workbench._ops.norm import BatchNorm
from workbench._ops.softmax import Softmax
from workbench._quant.folding import can_be_last, last_writer, passes_values_on
from workbench._quant.integers import (
    ChannelScales,
    Grid,
    IntegerModel,
    Numbers,
    check_sizes,
    check_sums,
    number_shapes,
    output_limit,
    weight_range,
)
from workbench._quant.softmax import LARGEST_STEP, ONE

KIND = "quantized network"


class Quantized(NamedTuple):
    model: IntegerModel
    spec: TaskSpec
    """With a scaling, the integers stand for standardised targets."""
    encoder: Encoder | None
    errors: dict[str, float]
    """What rounding cost each layer in calibration."""
    warnings: tuple[str, ...] = ()
    """What `quantize` had to say of it. A file does not keep these."""


def quantized_to_bytes(quantized: Quantized) -> bytes:
    model = quantized.model
    arrays: dict[str, NDArray[Any]] = {}
    for side, scales in (("input", model.input_scales), ("output", model.output_scales)):
        if scales is not None:
            arrays |= {f"{side}/scale": scales.scale, f"{side}/offset": scales.offset}
    for name, numbers in model.numbers.items():
        arrays |= {f"integers/{name}/{key}": array for key, array in numbers._asdict().items()}
        if model.graph[name].weight_count:
            arrays |= packed_mask(f"integers/{name}", mask := numbers.weights != 0)
            arrays[f"integers/{name}/weights"] = numbers.weights[mask]
    contents = Description(model.graph, quantized.spec, quantized.encoder).to_json()
    contents |= {"grids": model.grids, "errors": quantized.errors}
    contents |= {"reserved": model.reserved, "table_gains": model.table_gains, "unpaired": sorted(model.unpaired)}
    return container.serialized(KIND, abridged(contents), arrays)


def quantized_from_saved(contents: Any, arrays: Arrays) -> Quantized:
    """Whatever passes here is safe for the kernels and the C."""
    graph, spec, encoder = Description.from_json(contents)
    check_sizes(graph)
    if not can_be_last(last := last_writer(graph)) or any(isinstance(it.op, BatchNorm | Dropout) for it in graph.nodes):
        raise ValueError("its layers are not those of a quantized network")
    grids = {node.name: _grid(*contents["grids"][node.name]) for node in (graph.input, *graph.nodes)}
    if grids[last.name].zero or any(
        grids[it.name] != grids[it.inputs[0].name] for it in graph.nodes if passes_values_on(it)
    ):
        raise ValueError("its grids do not fit its layers")
    numbers = {it.name: _numbers(graph, it, arrays) for it in graph.nodes if not passes_values_on(it)}
    inputs, outputs = (whole_number("each reserved count", it) for it in contents["reserved"])
    input_scales = _channel_scales(arrays, "input", inputs, graph.input_shape[-1])
    output_scales = _channel_scales(arrays, "output", outputs, graph.output_shape[-1])
    gains = {
        name: real_number("each gain", gain, minimum=1e-30, maximum=1e30)
        for name, gain in dict(contents["table_gains"]).items()
    }
    unpaired = frozenset(map(str, contents["unpaired"]))
    model = IntegerModel(graph, grids, numbers, input_scales, output_scales, (inputs, outputs), gains, unpaired)
    check_sums(model)
    errors = {node.name: real_number("each error", contents["errors"][node.name]) for node in graph.nodes}
    return Quantized(model, spec, encoder, errors)


def _channel_scales(arrays: Arrays, side: str, reserved: int, channels: int) -> ChannelScales | None:
    if reserved not in (0, 1, channels):
        raise ValueError(f"it reserves {reserved} scales for an {side} of {channels} channels")
    if f"{side}/scale" not in arrays:
        return None
    scale, offset = (take(arrays, f"{side}/{key}", np.float32, (reserved,)) for key in ChannelScales._fields)
    if not (reserved and ((scale >= 1e-30) & (scale <= 1e30) & (abs(offset) <= 1e30)).all()):
        raise ValueError(f"the scales of its {side} are out of range")
    return ChannelScales(scale, offset)


def _grid(scale: object, zero: object) -> Grid:
    grid = Grid(
        real_number("each scale", scale, minimum=1e-30, maximum=1e30),
        whole_number("each zero point", zero, minimum=-128),
    )
    if grid.zero > 127:
        raise ValueError(f"each zero point ({zero}) must be at most 127")
    return grid


def _numbers(graph: Graph, node: Node, arrays: Arrays) -> Numbers:
    shape, by_row = number_shapes(node)
    prefix = f"integers/{node.name}"
    limit = output_limit(graph, node)
    bias, multiplier = (take(arrays, f"{prefix}/{key}", np.int32, by_row) for key in ("bias", "multiplier"))
    if node.weight_count:
        mask = unpacked_mask(arrays, prefix, shape)
        live = take(arrays, f"{prefix}/weights", np.int8, (node.weight_count if mask is None else int(mask.sum()),))
        weights: NDArray[Any] = np.zeros(shape, np.int8)
        weights[np.ones(shape, bool) if mask is None else mask] = live
    else:
        weights = take(arrays, f"{prefix}/weights", np.int32, shape)
    low, high = (-limit - 1, limit) if isinstance(node.op, Activation) else weight_range(node)
    is_bad_softmax = isinstance(node.op, Softmax) and not (
        node is graph.output and weights[0] == ONE and 0 <= bias[0] <= LARGEST_STEP
    )
    if not low <= weights.min() <= weights.max() <= high or (multiplier < 1).any() or is_bad_softmax:
        raise ValueError(f"the integers of layer {node.name!r} are out of range")
    return Numbers(weights, bias, multiplier)
