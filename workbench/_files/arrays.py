"""A network's numbers as the arrays of a file, in which a pruned weight takes at most a bit."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._files.container import Arrays, take
from workbench._graph.graph import Graph
from workbench._graph.store import Buffer, Params, ParamStore

_SKIP = 255


def live_values(values: NDArray[np.float32], mask: NDArray[np.bool_] | None) -> NDArray[np.float32]:
    """With the mask's axes, which come last, replaced by one over the live weights; unchanged if none is pruned."""
    if mask is None or mask.all():
        return values
    return values.reshape(*values.shape[: -mask.ndim], -1).take(np.flatnonzero(mask), axis=-1)


def take_values(
    arrays: Arrays, name: str, shape: tuple[int, ...], mask: NDArray[np.bool_] | None
) -> NDArray[np.float32]:
    """Undo `live_values`."""
    if mask is None or mask.all():
        return take(arrays, name, np.float32, shape)
    leading, positions = shape[: -mask.ndim], np.flatnonzero(mask)
    live = take(arrays, name, np.float32, (*leading, len(positions)))
    values = np.zeros((*leading, mask.size), np.float32)
    values[..., positions] = live
    return values.reshape(shape)


def params_to_arrays(graph: Graph, params: Params, section: str) -> Arrays:
    arrays: Arrays = {}
    for node in graph.nodes:
        store, prefix = params[node.name], f"{section}/{node.name}"
        mask = store[Buffer.MASK] if Buffer.MASK in node.parameter_shapes else None
        for key in node.parameter_shapes:
            if key == Buffer.MASK:
                arrays |= packed_mask(prefix, store[key])
            else:
                arrays[f"{prefix}/{key.name.lower()}"] = live_values(
                    store[key], mask if key == Buffer.WEIGHTS else None
                )
    return arrays


def params_from_arrays(graph: Graph, arrays: Arrays, section: str) -> Params:
    params = {}
    for node in graph.nodes:
        shapes, prefix = node.parameter_shapes, f"{section}/{node.name}"
        mask = unpacked_mask(arrays, prefix, shapes[Buffer.MASK]) if Buffer.MASK in shapes else None
        params[node.name] = store = ParamStore()
        for key, shape in shapes.items():
            if key != Buffer.MASK:
                name = f"{prefix}/{key.name.lower()}"
                store[key] = take_values(arrays, name, shape, mask if key == Buffer.WEIGHTS else None)
        if Buffer.MASK in shapes:
            store[Buffer.MASK] = np.ones(shapes[Buffer.MASK], bool) if mask is None else mask
    return params


def packed_mask(prefix: str, mask: NDArray[np.bool_]) -> Arrays:
    flat = mask.ravel()
    alive = np.count_nonzero(flat)
    if alive == flat.size:
        return {}
    bits = np.packbits(flat, bitorder="little")
    if alive < len(bits) and len(gaps := _gaps(flat)) < len(bits):
        return {f"{prefix}/mask_gaps": gaps}
    return {f"{prefix}/mask_bits": bits}


def _gaps(flat: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """A byte g under 255 means g pruned weights and then a live one; 255 means that many pruned weights alone.

    One live weight is imagined past the end, so that the bytes also state the size of the layer.
    """
    skips, rests = np.divmod(np.diff(np.flatnonzero(flat), prepend=-1, append=flat.size) - 1, _SKIP)
    ends = np.cumsum(skips + 1)
    gaps = np.full(ends[-1], _SKIP, np.uint8)
    gaps[ends - 1] = rests
    return gaps


def unpacked_mask(arrays: Arrays, prefix: str, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """None for a full mask. Nothing is allocated until the bytes have been found to fit the shape."""
    size = math.prod(shape)
    if (name := f"{prefix}/mask_bits") in arrays:
        bits = take(arrays, name, np.uint8, (-(-size // 8),))
        return np.unpackbits(bits, count=size, bitorder="little").astype(bool).reshape(shape)
    if (name := f"{prefix}/mask_gaps") not in arrays:
        return None
    gaps = take(arrays, name, np.uint8, (arrays[name].size,))
    ends_live = gaps != _SKIP
    positions = np.cumsum(gaps.astype(np.int64) + ends_live) - 1
    if not len(gaps) or not ends_live[-1] or positions[-1] != size:
        raise ValueError(f"the positions in array {name!r} do not fit a layer of {size} weights")
    mask = np.zeros(size, bool)
    mask[positions[ends_live][:-1]] = True
    return mask.reshape(shape)
