"""A quantized network as JSON and arrays."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._data.encoders import AnyEncoder
from workbench._data.task_spec import TaskSpec
from workbench._device.target import Target
from workbench._files import container
from workbench._files.container import Arrays, take
from workbench._files.migrations import abridged
from workbench._files.network import Description, packed_mask, unpacked_mask
from workbench._files.values import target_from_json, target_to_json
from workbench._graph.node import Node
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Bools
from workbench._quant.bits import bits_from_json, bits_to_json
from workbench._quant.formats import Bounds, ChannelScales, LayerConstants, QuantParams
from workbench._quant.four_bit import nibble_pairs, signed_nibbles
from workbench._quant.integers import IntegerModel, check_folded, check_model
from workbench._quant.rules import passes_values_on, rule_of

KIND = "quantized network"


class Quantized(NamedTuple):
    """All that a `QuantizedNetwork` holds."""

    model: IntegerModel
    spec: TaskSpec
    """The task. If it has a scaling, the integers stand for standardised targets."""
    encoder: AnyEncoder | None
    errors: dict[str, float]
    """What rounding cost each layer in calibration."""
    warnings: tuple[str, ...] = ()
    """The warnings that `quantize` gave. A file does not keep these."""
    target: Target | None = None
    """The target that `shrink` found the model for."""
    traits: SourceTraits = SourceTraits()
    """What it remembers of the model that it was imported from, for `dequantize`."""


def quantized_to_bytes(quantized: Quantized) -> bytes:
    model = quantized.model
    arrays: dict[str, NDArray[Any]] = {}
    for side, scales in (("input", model.input_scales), ("output", model.output_scales)):
        if scales is not None:
            arrays |= {f"{side}/scale": scales.scale, f"{side}/offset": scales.offset}
    for name, constants in model.constants.items():
        arrays |= {f"integers/{name}/{key}": array for key, array in constants._asdict().items()}
        if model.graph[name].weight_count:
            mask = model.mask(model.graph[name])
            arrays |= packed_mask(f"integers/{name}", mask)
            live = constants.weights[mask]
            arrays[f"integers/{name}/weights"] = _packed(live) if name in model.four_bit else live
    contents = Description(model.graph, quantized.spec, quantized.encoder).to_json()
    contents |= {"grids": model.quant_params, "errors": quantized.errors}
    contents |= {"reserved": model.reserved, "table_gains": model.table_gains, "unpaired": sorted(model.unpaired)}
    contents |= {"bounds": _bounds_to_json(model.bounds)} | quantized.traits.to_json() | bits_to_json(model.four_bit)
    return container.serialized(KIND, abridged(contents) | target_to_json(quantized.target), arrays)


def quantized_from_saved(contents: Any, arrays: Arrays) -> Quantized:
    """Read and check a file's contents. Whatever passes is safe for the engine and the C."""
    graph, spec, encoder = Description.from_json(contents)
    check_folded(graph)
    quant_params = {node.name: _quant_params(*contents["grids"][node.name]) for node in (graph.input, *graph.nodes)}
    four_bit = {name: _mask(graph[name], arrays) for name in sorted(bits_from_json(contents, graph))}
    constants = {it.name: _constants(it, arrays, it.name in four_bit) for it in graph.nodes if not passes_values_on(it)}
    inputs, outputs = (whole_number("each reserved count", it) for it in contents["reserved"])
    input_scales = _channel_scales(arrays, "input", inputs, graph.input_shape[-1])
    output_scales = _channel_scales(arrays, "output", outputs, graph.output_shape[-1])
    gains = {
        name: real_number("each gain", gain, minimum=1e-30, maximum=1e30)
        for name, gain in dict(contents["table_gains"]).items()
    }
    unpaired = frozenset(map(str, contents["unpaired"]))
    saved_bounds = contents["bounds"]
    bounds = None if saved_bounds is None else {graph[name].name: _bounds(*it) for name, it in saved_bounds.items()}
    model = IntegerModel(
        graph,
        quant_params,
        constants,
        input_scales,
        output_scales,
        (inputs, outputs),
        gains,
        unpaired,
        bounds,
        four_bit,
    )
    check_model(model)
    errors = {node.name: real_number("each error", contents["errors"][node.name]) for node in graph.nodes}
    return Quantized(
        model, spec, encoder, errors, target=target_from_json(contents), traits=SourceTraits.from_json(contents)
    )


def _bounds_to_json(bounds: dict[str, Bounds] | None) -> Any:
    return bounds and {name: [None if math.isinf(end) else end for end in ends] for name, ends in bounds.items()}


def _bounds(low: object, high: object) -> Bounds:
    return (
        -math.inf if low is None else real_number("each lower bound", low, maximum=0),
        math.inf if high is None else real_number("each upper bound", high, minimum=0),
    )


def _channel_scales(arrays: Arrays, side: str, reserved: int, channels: int) -> ChannelScales | None:
    if reserved not in (0, 1, channels):
        raise ValueError(f"it reserves {reserved} scales for an {side} of {channels} channels")
    if f"{side}/scale" not in arrays:
        return None
    scale, offset = (take(arrays, f"{side}/{key}", np.float32, (reserved,)) for key in ChannelScales._fields)
    if not (reserved and ((scale >= 1e-30) & (scale <= 1e30) & (abs(offset) <= 1e30)).all()):
        raise ValueError(f"the scales of its {side} are out of range")
    return ChannelScales(scale, offset)


def _quant_params(scale: object, zero_point: object) -> QuantParams:
    params = QuantParams(
        real_number("each scale", scale, minimum=1e-30, maximum=1e30),
        whole_number("each zero point", zero_point, minimum=-128),
    )
    if params.zero_point > 127:
        raise ValueError(f"each zero point ({zero_point}) must be at most 127")
    return params


def _packed(weights: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Two weights to a byte, the first in its low half."""
    return nibble_pairs(*np.pad(weights.view(np.uint8), (0, len(weights) % 2)).reshape(-1, 2).T)


def _mask(node: Node, arrays: Arrays) -> Bools:
    shape, _ = rule_of(node).constant_shapes(node)
    mask = unpacked_mask(arrays, f"integers/{node.name}", shape)
    return np.ones(shape, bool) if mask is None else mask


def _constants(node: Node, arrays: Arrays, is_four_bit: bool) -> LayerConstants:
    shape, by_row = rule_of(node).constant_shapes(node)
    prefix = f"integers/{node.name}"
    bias, multiplier = (take(arrays, f"{prefix}/{key}", np.int32, by_row) for key in ("bias", "multiplier"))
    if node.weight_count:
        mask = _mask(node, arrays)
        count = int(mask.sum())
        weights: NDArray[Any] = np.zeros(shape, np.int8)
        if is_four_bit:
            weights[mask] = signed_nibbles(take(arrays, f"{prefix}/weights", np.uint8, (-(-count // 2),)), count)
        else:
            weights[mask] = take(arrays, f"{prefix}/weights", np.int8, (count,))
    else:
        weights = take(arrays, f"{prefix}/weights", np.int32, shape)
    return LayerConstants(weights, bias, multiplier)
