"""A user's module as a refit sees it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from workbench._data.part import unlabelled
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._engines.torch.paused import StopForward
from workbench._engines.torch.probes import Watcher
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import CONVOLUTIONS, as_array, load_params, tensor_at
from workbench._engines.torch.walks import NORMS, Walks
from workbench._graph.node import Node
from workbench._graph.outline import Slot
from workbench._graph.store import Buffer, Floats, Params
from workbench._ops.linear import Conv, ConvTranspose
from workbench._pruning.refit import Linear, Norm

_BATCH = 64
_TRIAL = 13  # A prime: a layer that reads only some of the samples, as an expert does, rarely gets a multiple.
_DEEP = 12  # With fewer layers, running from the input costs less than a copy of the module for each batch.


def _stop_forward(*_: object) -> None:
    raise StopForward


class ModuleParts:
    """It leaves out a weight that is tied, used twice or only looked up: a fit to one use would spoil the others."""

    def __init__(self, held: ModuleInfo, module_traits: ModuleTraits, x: NDArray[Any]) -> None:
        self._outline = held.outline
        self._runner = Runner(held, held.start, module_traits)
        self._norms = {path: it for path, it in self._runner.module.named_modules() if isinstance(it, NORMS)}
        trial = self._watched(x[np.arange(_TRIAL) % len(x)])
        self.parts = list(self._parts({name: calls[0] for name, calls in trial.items() if len(calls) == 1}))
        is_plain = (
            module_traits.chances[False] == "none" and not module_traits.calls_compiled_code
        )  # The others set global state.
        self._walks = Walks(self._runner, self.parts, _BATCH) if is_plain and len(self.parts) >= _DEEP else None

    def _watched(self, x: NDArray[Any], only: str | None = None) -> dict[str, list[torch.Tensor]]:
        module = self._runner.module
        layers = [(it, tensor_at(module, it)) for it in self._outline.layers if only in (None, it.name)]
        with torch.inference_mode(False), ExitStack() as stack:
            watcher = stack.enter_context(closing(Watcher(module, layers, inputs=True)))
            for path, norm in self._norms.items():
                if only in (None, path) and norm.running_mean is not None:

                    def note(_: nn.Module, given: tuple[torch.Tensor, ...], path: str = path) -> None:
                        watcher.calls[path].append(given[0].detach().movedim(1, -1))

                    stack.callback(norm.register_forward_pre_hook(note).remove)
            if only is not None and any(part.name == only for part in self.parts):  # It is called just once.
                path = only if only in self._norms else layers[0][0].paths[0].rpartition(".")[0]
                stack.callback(module.get_submodule(path).register_forward_hook(_stop_forward).remove)
            with suppress(StopForward):
                self._runner.predict(unlabelled(x), is_watched=True)
        return watcher.calls

    def _parts(self, reads: dict[str, torch.Tensor]) -> Iterator[Linear | Norm]:
        slots = {slot.name: slot for slot in self._outline.slots}
        for name, x in reads.items():
            if name in self._norms:
                mean, variance = ((f"{name}.running_{it}".lstrip("."), Buffer.WEIGHTS) for it in ("mean", "var"))
                yield Norm(name, tuple(x.shape[1:]), mean, variance, self._norms[name].eps)
            elif len(slots[name].paths) == 1 and (layer := self._linear(slots[name], x)) is not None:
                yield layer

    def _linear(self, slot: Slot, x: torch.Tensor) -> Linear | None:
        path, _, leaf = slot.paths[0].rpartition(".")
        owner = self._runner.module.get_submodule(path)
        bias = f"{path}.{leaf.replace('weight', 'bias')}".lstrip(".")
        key = next(((it.name, Buffer.WEIGHTS) for it in self._outline.slots if it.paths == (bias,) and it.learns), None)
        if not isinstance(owner, CONVOLUTIONS):  # The batch may lie along any axis but the last.
            rows, rest = divmod(x.numel() // x.shape[-1], _TRIAL)
            return None if rest else Linear(slot.name, (rows, x.shape[-1]), (), key, False)
        options = {name: getattr(owner, name) for name in ("stride", "dilation", "groups")}
        options |= {"output_padding": owner.output_padding} if owner.transposed else {}
        is_stock = type(owner).forward.__module__.startswith("torch.") and owner.padding_mode == "zeros"
        if not is_stock or len(x) != _TRIAL:
            return None
        padding: Any = 0 if owner.padding == "valid" else owner.padding
        op = (ConvTranspose if owner.transposed else Conv)(
            owner.out_channels, owner.kernel_size, padding=padding, **options
        )
        return Linear(slot.name, tuple(x.shape[1:]), Node(slot.name, op, [Node.input(x.shape[1:])]).axes, key, False)

    def inputs(self, params: Params, name: str, x: NDArray[Any], rows: slice) -> Floats:
        reads: list[Floats] = []
        is_loaded = False
        for start in range(rows.start, rows.stop, _BATCH):
            batch = range(start, min(start + _BATCH, rows.stop))
            found = self._walks.reads(params, name, x, batch) if self._walks else []
            if not found:
                if not is_loaded:
                    load_params(self._runner.module, self._outline, params)
                    is_loaded = True
                found = self._watched(x[batch.start : batch.stop], name)[name]
            reads += map(as_array, found)
        if not reads:  # as of an embedding
            return np.ones((1, params[name][Buffer.WEIGHTS].shape[-1]), np.float32)
        return np.concatenate([it.reshape(-1, it.shape[-1]) for it in reads])

    def outputs(self, params: Params, x: NDArray[Any], rows: slice) -> Floats:
        x = x[rows]
        load_params(self._runner.module, self._outline, params)
        return np.concatenate(
            [self._runner.predict(unlabelled(x[at : at + _BATCH])) for at in range(0, len(x), _BATCH)]
        )
