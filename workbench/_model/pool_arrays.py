"""Pooling of plain channels-last arrays, on the kernels that the layers use."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._kernels import pool
from workbench._kernels.buffers import empty
from workbench._kernels.jit import Kernel
from workbench._kernels.program import Call, Phase, Program
from workbench._memory import check_fits
from workbench._model.pool_tables import Links, PoolTables
from workbench._model.sizes import Shape

Floats = NDArray[np.float32]


def pooling_call(kernel: Kernel[pool.Pooling], links: Links, items: int, width: int, **fields: Any) -> Call:
    positions = len(links.starts) - 1
    arguments = pool.Pooling(items=items, width=width, out_positions=positions, **links._asdict(), **fields)
    cycles = items * (len(links.members) + positions) * (width / 4 + 4)
    return Call.split(kernel, arguments, cycles=cycles, most=items * positions)


def as_floats(name: str, values: ArrayLike) -> Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} (of dtype {array.dtype}) must hold real numbers")
    return np.asarray(array, np.float32, order="C")


def _result(x: Floats, axes: Shape, dtype: type = np.float32) -> NDArray[Any]:
    shape = (len(x), *axes, x.shape[-1])
    check_fits(4 * math.prod(shape), f"a result of shape {shape}")
    return empty(*shape, dtype=dtype)


def _call(kernel: Kernel[pool.Pooling], links: Links, x: Floats, **fields: Any) -> Call:
    return pooling_call(kernel, links, len(x), x.shape[-1], x=x, x_positions=math.prod(x.shape[1:-1]), **fields)


def _run(call: Call) -> None:
    Program([Phase([call])]).run()


def weighted_sums(x: Floats, links: Links, axes: Shape) -> Floats:
    out = _result(x, axes)
    _run(_call(pool.weighted_sums, links, x, out=out))
    return out


def maxima(x: Floats, tables: PoolTables, indices: NDArray[np.int32] | None = None) -> Floats:
    out = _result(x, tables.output_axes)
    _run(_call(pool.maxima, tables.windows, x, out=out, indices=indices))
    return out


def maxima_with_indices(x: Floats, tables: PoolTables) -> tuple[Floats, NDArray[np.int32]]:
    indices = _result(x, tables.output_axes, np.int32)
    return maxima(x, tables, indices), indices


def _check_range(indices: NDArray[Any], positions: int) -> None:
    outside = indices[(indices < 0) | (indices >= positions)]
    if outside.size:
        raise ValueError(f"indices (such as {outside[0]}) must be from 0 to {positions - 1}, the input's last position")


def route_to_maxima(grad: Floats, indices: ArrayLike, tables: PoolTables) -> Floats:
    indices, positions = np.asarray(indices), math.prod(tables.input_axes)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices (of dtype {indices.dtype}) must be integers")
    if indices.shape != grad.shape:
        raise ValueError(f"indices (shape {indices.shape}) must have the output's shape, {grad.shape}")
    if indices.dtype != np.int32:
        _check_range(indices, positions)
    out = _result(grad, tables.input_axes)
    call = _call(pool.route_to_maxima, tables.readers, grad, out=out, indices=np.asarray(indices, np.int32, order="C"))
    routed = np.zeros(call.tasks, np.int64)
    call.set(routed=routed)
    _run(call)
    if strays := grad.size - int(routed.sum()):
        _check_range(indices, positions)
        raise ValueError(f"indices must each lie in their own window, and {strays} do not: are they another pool's?")
    return out
