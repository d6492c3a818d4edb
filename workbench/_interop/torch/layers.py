"""Turns one recognised PyTorch operation into a layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from workbench import nn
from workbench._interop.torch.activations import ACTIVATIONS

Pairs = tuple[tuple[int, int], ...]


@dataclass
class Unsupported(Exception):
    """Why an operation cannot be imported; the reader adds which and where."""

    reason: str
    culprit: torch.fx.Node | None = None  # If it is not the operation being read.


@dataclass(frozen=True)
class Call:
    """An operation's options as plain values, and the spatial sizes around it."""

    options: dict[str, Any]
    input_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...]
    padding: Pairs = ()  # Zeros that an earlier `pad` put around the input.

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def per_axis(self, key: str) -> tuple[int, ...]:
        values = self[key] if isinstance(self[key], Sequence) else [self[key]]
        return tuple(int(value) for value in values) * (len(self.input_sizes) if len(values) == 1 else 1)

    def size(self, key: str) -> int | tuple[int, ...]:
        return _shortest(self.per_axis(key))

    def pool_stride(self) -> int | tuple[int, ...] | None:
        return self.size("stride") if self["stride"] and self.size("stride") != self.size("kernel_size") else None


def _shortest(sizes: Sequence[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def _dense(call: Call) -> nn.Layer:
    return nn.Dense(len(call["weight"]), bias=call["bias"] is not None)


def _conv(call: Call) -> nn.Layer:
    if call.options.get("mode", "zeros") != "zeros":
        raise Unsupported(f"padding_mode={call['mode']!r} is not supported, only 'zeros'")
    channels, _, *kernel = call["weight"].shape
    if call["padding"] == "same":
        totals = [dilation * (size - 1) for size, dilation in zip(kernel, call.per_axis("dilation"), strict=True)]
    elif call["padding"] == "valid":
        totals = [0] * len(kernel)
    else:
        totals = [2 * amount for amount in call.per_axis("padding")]
    earlier = call.padding or ((0, 0),) * len(kernel)
    pairs = tuple(
        (before + total // 2, after + total - total // 2)
        for total, (before, after) in zip(totals, earlier, strict=True)
    )
    symmetric = all(before == after for before, after in pairs)
    return nn.Conv(
        channels,
        _shortest(kernel),
        stride=call.size("stride"),
        padding=_shortest([before for before, _ in pairs]) if symmetric else pairs,
        dilation=call.size("dilation"),
        groups=call["groups"],
        bias=call["bias"] is not None,
    )


def _batch_norm(call: Call) -> nn.Layer:
    if call["running_mean"] is None or call["running_var"] is None:
        raise Unsupported("it keeps no running statistics (track_running_stats=False)")
    return nn.BatchNorm(momentum=0.1 if call["momentum"] is None else call["momentum"], eps=call["eps"])


def batch_norm_cautions(call: Call) -> tuple[str, ...]:
    cautions = {
        "has no scale or shift of its own (affine=False); here it learns both, from 1 and 0": call["weight"] is None,
        "averages all batches alike (momentum=None); here it trains with momentum 0.1": call["momentum"] is None,
    }
    return tuple(caution for caution, applies in cautions.items() if applies)


def _max_pool(call: Call) -> nn.Layer:
    return nn.MaxPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        dilation=call.size("dilation"),
        ceil_mode=bool(call["ceil_mode"]),
    )


def _avg_pool(call: Call) -> nn.Layer:
    if call["divisor_override"] is not None:
        raise Unsupported("divisor_override is not supported")
    return nn.AvgPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        ceil_mode=bool(call["ceil_mode"]),
        count_include_pad=bool(call["count_include_pad"]),
    )


def _activation(kind: type[nn.Layer], call: Call) -> nn.Layer:
    return kind(**{ours: call[theirs] for theirs, ours in ACTIVATIONS[kind].fields.items()})


BUILDERS: dict[str, Callable[[Call], nn.Layer]] = {
    "linear": _dense,
    "conv": _conv,
    "batch_norm": _batch_norm,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": lambda call: nn.AdaptiveAvgPool(_shortest(call.output_sizes)),
    **{it.function: partial(_activation, kind) for kind, it in ACTIVATIONS.items()},
    "dropout": lambda call: nn.Dropout(call["p"]),
}


def tensors_of(call: Call) -> dict[str, torch.Tensor]:
    """The learnt numbers among an operation's options."""
    tensors = {key: value for key, value in call.options.items() if isinstance(value, torch.Tensor)}
    for key, tensor in tensors.items():
        if not torch.isfinite(tensor).all():
            raise Unsupported(f"its {key} holds NaN or infinite values")
    return tensors


def pad_pairs(call: Call) -> Pairs:
    """The (before, after) amounts of a `pad` for each spatial axis, added to any that were already there."""
    if call["mode"] != "constant" or call["value"]:
        raise Unsupported("only padding with zeros is supported")
    amounts = [*call["pad"], *[0] * 2 * len(call.input_sizes)]
    if min(amounts) < 0 or any(amounts[2 * len(call.input_sizes) :]):
        raise Unsupported("it crops, or pads an axis that is not spatial")
    # PyTorch lists the last axis first.
    pairs = [(amounts[2 * axis], amounts[2 * axis + 1]) for axis in reversed(range(len(call.input_sizes)))]
    earlier = call.padding or ((0, 0),) * len(pairs)
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(pairs, earlier, strict=True))
