"""Works out, from one call of a layer, the input that each of its weight tensors multiplies."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from workbench._engines.torch.tensors import CONVOLUTIONS, is_transposed_linear

WeightInputs = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""Pairs of a weight tensor and the input that it multiplies, with channels last."""


def _linear(layer: Any, arguments: dict[str, Any], output: Any) -> WeightInputs:
    yield layer.weight, arguments["input"]


def _convolution(layer: Any, arguments: dict[str, Any], output: Any) -> WeightInputs:
    yield layer.weight, arguments["input"].movedim(-1 - len(layer.kernel_size), -1)


def _attention(layer: nn.MultiheadAttention, arguments: dict[str, Any], output: Any) -> WeightInputs:
    parts = [arguments[name] for name in ("query", "key", "value")]
    if layer.in_proj_weight is None:
        yield from zip((layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight), parts, strict=True)
    else:  # Its thirds are three groups, each with channels of its own.
        rows = nn.utils.rnn.pad_sequence([part.flatten(0, -2) for part in parts])
        yield layer.in_proj_weight, rows.flatten(1)
    # Attention never calls its out_proj as a module. With the identity for those weights, it returns their input.
    projection = layer.out_proj
    identity = {"out_proj.weight": torch.eye(layer.embed_dim).to(projection.weight)}
    identity |= {} if projection.bias is None else {"out_proj.bias": torch.zeros_like(projection.bias)}
    was_training = layer.training
    layer.training = False
    try:
        mixed, _ = torch.func.functional_call(layer, identity, (), arguments)
    finally:
        layer.training = was_training
    yield projection.weight, mixed


def _values(sequence: torch.Tensor | PackedSequence) -> torch.Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _recurrent(layer: nn.RNNBase, arguments: dict[str, Any], output: Any) -> WeightInputs:
    """A recurrent layer's inputs. Its outputs serve as its hidden states, since each step reads the one before."""
    x = arguments["input"]
    for depth in range(layer.num_layers):
        y = output[0] if depth + 1 == layer.num_layers else _first_layers(layer, depth + 1, arguments)
        suffixes = [f"_l{depth}", f"_l{depth}_reverse"][: 1 + layer.bidirectional]
        for suffix, states in zip(suffixes, _values(y).chunk(len(suffixes), -1), strict=True):
            yield getattr(layer, f"weight_ih{suffix}"), _values(x)
            yield getattr(layer, f"weight_hh{suffix}"), states
        x = y


def _first_layers(layer: nn.RNNBase, count: int, arguments: dict[str, Any]) -> Any:
    """The outputs of the first `count` layers of a stacked RNN."""
    kind = next(kind for kind in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(layer, kind))
    extra_options = {nn.LSTM: ["proj_size"], nn.RNN: ["nonlinearity"]}.get(kind, [])
    options = {name: getattr(layer, name) for name in ("bias", "batch_first", "bidirectional", *extra_options)}
    truncated = kind(layer.input_size, layer.hidden_size, count, device="meta", **options)
    weights = {name: getattr(layer, name).clone() for name, _ in truncated.named_parameters()}
    initial_state = arguments.get("hx")
    rows = count * (1 + layer.bidirectional)
    if initial_state is not None:
        initial_state = (
            initial_state[:rows]
            if isinstance(initial_state, torch.Tensor)
            else tuple(state[:rows] for state in initial_state)
        )
    truncated.load_state_dict(weights, assign=True)
    truncated.flatten_parameters()
    return truncated(arguments["input"], initial_state)[0]


def _cell(layer: nn.RNNCellBase, arguments: dict[str, Any], output: Any) -> WeightInputs:
    yield layer.weight_ih, arguments["input"]
    yield layer.weight_hh, output if isinstance(output, torch.Tensor) else output[0]


_ATTENTION_ARGUMENTS = "query key value key_padding_mask need_weights attn_mask average_attn_weights is_causal"
_READERS: list[tuple[Any, Any, str]] = [
    (nn.Linear, _linear, "input"),
    (CONVOLUTIONS, _convolution, "input"),
    (nn.MultiheadAttention, _attention, _ATTENTION_ARGUMENTS),
    (nn.RNNBase, _recurrent, "input hx"),
    (nn.RNNCellBase, _cell, "input hx"),
]


def reader_of(layer: nn.Module) -> tuple[Any, list[str]] | None:
    """The function that finds a layer's inputs, and the names of the layer's arguments.

    A subclass with a `forward` of its own may do anything, so it is read only if it is a linear or convolution layer.
    """
    if is_transposed_linear(layer):
        return _linear, ["input"]
    for kinds, read, names in _READERS:
        is_stock = type(layer).forward.__module__.startswith("torch.")
        if isinstance(layer, kinds) and (is_stock or read in (_linear, _convolution)):
            return read, names.split()
    return None
