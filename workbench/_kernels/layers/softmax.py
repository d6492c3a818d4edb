"""A softmax over each site's channels, and its gradient. A task is a range of sites."""

import math
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, floats, split_range

_LEAST_EXPONENT = -80.0  # Below it a float32 result would be subnormal, which is slow.


class Softmax(NamedTuple):
    """The arguments of both kernels. The arrays are (site, channel, lane), and a lone sample has one lane."""

    sites: int
    channels: int
    lanes: int
    is_log: int
    x: Address  # for the gradient: the layer's output
    out: Address
    grad: Address = None


@Kernel
def softmax(arguments: Pointer[Softmax], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    x = floats(op.x)
    out = floats(op.out)
    size = op.channels * op.lanes
    first, last = split_range(op.sites, task, tasks)
    for site in range(first, last):
        for start in range(site * size, site * size + op.lanes):
            maximum = float(x[start])
            for at in range(start, start + size, op.lanes):
                maximum = max(maximum, float(x[at]))
            total = 0.0
            for at in range(start, start + size, op.lanes):
                total += math.exp(x[at] - maximum)
            log_total = math.log(total)
            for at in range(start, start + size, op.lanes):
                log = x[at] - maximum - log_total
                out[at] = log if op.is_log else 0.0 if log < _LEAST_EXPONENT else math.exp(log)


@Kernel
def softmax_gradient(arguments: Pointer[Softmax], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    y = floats(op.x)
    grad = floats(op.grad)
    out = floats(op.out)
    size = op.channels * op.lanes
    first, last = split_range(op.sites, task, tasks)
    for site in range(first, last):
        for start in range(site * size, site * size + op.lanes):
            total = 0.0
            for at in range(start, start + size, op.lanes):
                total += grad[at] if op.is_log else grad[at] * y[at]
            for at in range(start, start + size, op.lanes):
                out[at] = grad[at] - math.exp(y[at]) * total if op.is_log else y[at] * (grad[at] - total)
