"""A network's forward pass in PyTorch's functions, in float64, sharing nothing with the engine but the numbers."""

import math

import numpy as np
import pytest

from workbench import Buffer, nn
from workbench._ops.linear import ConvTranspose
from workbench._ops.merge import Add, Join, Multiply

torch = pytest.importorskip("torch")
F = torch.nn.functional


def per_axis(value, rank):
    return (value,) * rank if isinstance(value, int) else tuple(value)


def _pads(layer, sizes):
    rank = len(sizes)
    if layer.padding != "same":
        return [per_axis(side, 2) for side in per_axis(layer.padding, rank)]
    options = (per_axis(option, rank) for option in (layer.kernel_size, layer.stride, layer.dilation))
    totals = [
        max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in zip(sizes, *options, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def torch_pool(layer, x, **options):
    """x is channels-first."""
    rank = x.ndim - 2
    if isinstance(layer, nn.AdaptiveAvgPool):
        return getattr(F, f"adaptive_avg_pool{rank}d")(x, layer.output_size)
    if isinstance(layer, nn.AdaptiveMaxPool):
        return getattr(F, f"adaptive_max_pool{rank}d")(x, layer.output_size, **options)
    window = (layer.kernel_size, layer.stride or layer.kernel_size, layer.padding)
    if isinstance(layer, nn.MaxPool):
        return getattr(F, f"max_pool{rank}d")(x, *window, layer.dilation, ceil_mode=layer.ceil_mode, **options)
    return getattr(F, f"avg_pool{rank}d")(x, *window, layer.ceil_mode, layer.count_include_pad)


class Reference:
    def __init__(self, network):
        self.graph, self.outputs = network._graph, {}
        self.tensors = {
            (node.name, key): torch.tensor(
                network.params[node.name][key].astype(np.float64), requires_grad=key in (Buffer.WEIGHTS, Buffer.BIAS)
            )
            for node in self.graph.nodes
            for key in node.parameter_shapes
        }

    def parameters(self):
        return [tensor for tensor in self.tensors.values() if tensor.requires_grad]

    def __call__(self, x, training=True):
        source = x
        for node in self.graph.nodes:
            inputs = [self.outputs[earlier.name] if earlier.inputs else source for earlier in node.inputs]
            x = self.outputs[node.name] = self._layer(node, training, *inputs).clone()
            if x.requires_grad:
                x.retain_grad()
        return x

    def _layer(self, node, training, x, *others):
        layer = node.op
        weights, bias, mask, mean, variance = (
            self.tensors.get((node.name, Buffer[key]))
            for key in ("WEIGHTS", "BIAS", "MASK", "RUNNING_MEAN", "RUNNING_VAR")
        )
        first = x.movedim(-1, 1)
        match layer:
            case nn.Dense():
                return F.linear(x, weights * mask, bias)
            case nn.Conv():
                padded = F.pad(first, [side for pair in reversed(_pads(layer, x.shape[1:-1])) for side in pair])
                filters, convolve = (weights * mask).movedim(-1, 1), getattr(F, f"conv{x.ndim - 2}d")
                return convolve(padded, filters, bias, layer.stride, 0, layer.dilation, layer.groups).movedim(1, -1)
            case nn.BatchNorm():  # As a table: with a last axis of 1, PyTorch's gradient depends on the memory format.
                table = x.reshape(-1, x.shape[-1])
                normed = F.batch_norm(table, mean, variance, weights, bias, training, layer.momentum, layer.eps)
                return normed.reshape(x.shape)
            case nn.MaxPool() | nn.AdaptiveMaxPool() | nn.AvgPool() | nn.AdaptiveAvgPool():
                return torch_pool(layer, first).movedim(1, -1)
            case Add():
                return x + others[0]
            case Multiply():
                return x * others[0]
            case Join():
                return torch.cat([x, *others], -1)
            case ConvTranspose():  # With no padding
                filters = (weights * mask).unflatten(0, (layer.groups, -1)).movedim(-1, 1).flatten(0, 1)
                transposed = getattr(F, f"conv_transpose{x.ndim - 2}d")
                options = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
                return transposed(first, filters, bias, **options).movedim(1, -1)
            case nn.LeakyReLU():
                return F.leaky_relu(x, layer.slope)
            case nn.Dropout(rate=0):
                return x
            case nn.Flatten():
                return x.flatten(1)
        return getattr(F, type(layer).__name__.lower())(x)


def assert_close(actual, expected, what="", tolerance=2e-5, scale=0.0):
    """To a share of the largest value, since float32 sums lose that much in every term."""
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    assert actual.shape == expected.shape, what
    largest = max(np.abs(expected).max(initial=0), scale, 1e-6)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, err_msg=str(what))
