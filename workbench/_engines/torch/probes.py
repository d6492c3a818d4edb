"""Watches a module's training passes for the gradients and inputs that criteria read."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from workbench._engines.torch.modes import eagerly
from workbench._engines.torch.tensors import CONVOLUTIONS, as_array, is_transposed_linear
from workbench._forking import cached_property
from workbench._graph.outline import Slot
from workbench._graph.store import Floats, Marks

Reads = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""Weights, each with what it multiplies: channels last."""


def _linear(layer: Any, given: dict[str, Any], output: Any) -> Reads:
    yield layer.weight, given["input"]


def _convolution(layer: Any, given: dict[str, Any], output: Any) -> Reads:
    yield layer.weight, given["input"].movedim(-1 - len(layer.kernel_size), -1)


def _attention(layer: nn.MultiheadAttention, given: dict[str, Any], output: Any) -> Reads:
    parts = [given[name] for name in ("query", "key", "value")]
    if layer.in_proj_weight is None:
        yield from zip((layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight), parts, strict=True)
    else:  # Its thirds are three groups, each with channels of its own.
        rows = nn.utils.rnn.pad_sequence([part.flatten(0, -2) for part in parts])
        yield layer.in_proj_weight, rows.flatten(1)
    # It never calls its last layer. With the identity for that layer's weights, it returns what the layer reads.
    last = layer.out_proj
    identity = {"out_proj.weight": torch.eye(layer.embed_dim).to(last.weight)}
    identity |= {} if last.bias is None else {"out_proj.bias": torch.zeros_like(last.bias)}
    was_training = layer.training
    layer.training = False
    try:
        mixed, _ = torch.func.functional_call(layer, identity, (), given)
    finally:
        layer.training = was_training
    yield last.weight, mixed


def _values(sequence: torch.Tensor | PackedSequence) -> torch.Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _recurrent(layer: nn.RNNBase, given: dict[str, Any], output: Any) -> Reads:
    """The state that a step reads is what the step before gave, so a layer's outputs stand for its states."""
    x = given["input"]
    for depth in range(layer.num_layers):
        y = output[0] if depth + 1 == layer.num_layers else _first_layers(layer, depth + 1, given)
        suffixes = [f"_l{depth}", f"_l{depth}_reverse"][: 1 + layer.bidirectional]
        for suffix, states in zip(suffixes, _values(y).chunk(len(suffixes), -1), strict=True):
            yield getattr(layer, f"weight_ih{suffix}"), _values(x)
            yield getattr(layer, f"weight_hh{suffix}"), states
        x = y


def _first_layers(layer: nn.RNNBase, count: int, given: dict[str, Any]) -> Any:
    kind = next(kind for kind in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(layer, kind))
    own = {nn.LSTM: ["proj_size"], nn.RNN: ["nonlinearity"]}.get(kind, [])
    options = {name: getattr(layer, name) for name in ("bias", "batch_first", "bidirectional", *own)}
    part = kind(layer.input_size, layer.hidden_size, count, device="meta", **options)
    weights = {name: getattr(layer, name).clone() for name, _ in part.named_parameters()}
    start = given.get("hx")
    rows = count * (1 + layer.bidirectional)
    if start is not None:
        start = start[:rows] if isinstance(start, torch.Tensor) else tuple(it[:rows] for it in start)
    part.load_state_dict(weights, assign=True)
    part.flatten_parameters()
    return part(given["input"], start)[0]


def _cell(layer: nn.RNNCellBase, given: dict[str, Any], output: Any) -> Reads:
    yield layer.weight_ih, given["input"]
    yield layer.weight_hh, output if isinstance(output, torch.Tensor) else output[0]


_ATTENTION_ARGUMENTS = "query key value key_padding_mask need_weights attn_mask average_attn_weights is_causal"
_READERS: list[tuple[Any, Any, str]] = [
    (nn.Linear, _linear, "input"),
    (CONVOLUTIONS, _convolution, "input"),
    (nn.MultiheadAttention, _attention, _ATTENTION_ARGUMENTS),
    (nn.RNNBase, _recurrent, "input hx"),
    (nn.RNNCellBase, _cell, "input hx"),
]


def _reader_of(layer: nn.Module) -> tuple[Any, list[str]] | None:
    """A subclass with a `forward` of its own may do anything, so only one that computes a plain product is read."""
    if is_transposed_linear(layer):
        return _linear, ["input"]
    for kinds, read, names in _READERS:
        is_stock = type(layer).forward.__module__.startswith("torch.")
        if isinstance(layer, kinds) and (is_stock or read in (_linear, _convolution)):
            return read, names.split()
    return None


def is_read(layer: nn.Module) -> bool:
    return _reader_of(layer) is not None


class PassingHook:
    """Calls a function. Copies and pickles of a module get a hook that does nothing in its place."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (sys.audit, "workbench.hook")  # It takes any arguments, and unpickles without this package.

    def __call__(self, *arguments: Any) -> None:
        self._function(*arguments)


class Watcher:
    """With `norms_only`, inputs shrink at once to one row with the same norm in each channel."""

    def __init__(
        self, module: nn.Module, layers: Iterable[tuple[Slot, torch.Tensor]], *, inputs: bool, norms_only: bool = False
    ) -> None:
        self._norms_only = norms_only
        self._seen: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._undo = ExitStack()
        if not inputs:
            return
        slots = {id(weights): slot for slot, weights in layers}
        for layer in filter(_reader_of, module.modules()):
            own = {path: slots[id(it)] for path, it in layer.named_parameters() if id(it) in slots}
            self._undo.enter_context(
                layer.register_forward_hook(PassingHook(partial(self._watch, own)), with_kwargs=True)
            )
        self._undo.enter_context(eagerly())

    def _watch(
        self, own: dict[str, Slot], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """Under DataParallel the layer is a replica, whose weights are other tensors under the same paths."""
        if torch.is_grad_enabled() and (reader := _reader_of(layer)):
            read, names = reader
            given = dict(zip(names, args, strict=False)) | kwargs
            if isinstance(given.get(names[0]), torch.Tensor | PackedSequence):
                slots = {id(attrgetter(path)(layer)): slot for path, slot in own.items()}
                with torch.no_grad():  # This also keeps the passes that readers make from being watched.
                    self._note(slots, read(layer, given, output))

    def _note(self, slots: dict[int, Slot], reads: Reads) -> None:
        for weights, x in reads:
            if (slot := slots.get(id(weights))) and x.numel():
                groups, rest = divmod(x.shape[-1], slot.our_shape[-1])
                if not rest and slot.our_shape[0] % groups == 0:
                    x = x.detach().float()
                    self._seen[slot.name].append(
                        x.reshape(-1, x.shape[-1]).norm(dim=0)[None] if self._norms_only else x
                    )

    def close(self) -> None:
        self._undo.close()

    @property
    def calls(self) -> dict[str, list[torch.Tensor]]:
        """What each layer has read, in the order of their first calls."""
        return self._seen

    def inputs(self, slot: Slot) -> Floats:
        """A layer that read no channels, as an embedding does not, gets one row with the others' typical norm."""
        if not (seen := self._seen.get(slot.name)):
            return np.full((1, slot.our_shape[-1]), self._typical_norm, np.float32)
        alike = [x.cpu() for x in seen if x.shape[-1] == seen[0].shape[-1]]
        return as_array(alike[0] if len(alike) == 1 else torch.cat([x.reshape(-1, x.shape[-1]) for x in alike]))

    @cached_property
    def _typical_norm(self) -> float:
        squares = [sum(float(x.square().sum()) / x.shape[-1] for x in seen) for seen in self._seen.values()]
        return float(np.sqrt(np.median(squares))) if squares else 1.0


@dataclass(frozen=True)
class LayerProbe:
    """Arrays are made when they are read, one layer at a time."""

    slot: Slot
    mask: Marks
    grad: torch.Tensor | None
    watcher: Watcher

    @property
    def dense_gradients(self) -> Floats:
        if self.grad is None:
            return np.zeros(self.mask.shape, np.float32)
        return self.slot.ours(as_array(self.grad.to_dense()))

    @property
    def gradients(self) -> Floats:
        return np.where(self.mask, self.dense_gradients, np.float32(0))

    @property
    def inputs(self) -> Floats:
        return self.watcher.inputs(self.slot)
