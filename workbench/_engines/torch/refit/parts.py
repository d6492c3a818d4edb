"""Presents a user's module to the refit, as the linear layers and batch norms that it can fit."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from workbench._data.part import unlabelled
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._engines.torch.probes import InputRecorder
from workbench._engines.torch.refit.paused_forward import StopForward
from workbench._engines.torch.refit.paused_passes import NORMS, PausedPasses
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import CONVOLUTIONS, as_array, load_params, tensor_at
from workbench._graph.node import Node
from workbench._graph.outline import Slot
from workbench._graph.store import Buffer, Floats, Params
from workbench._ops.linear import Conv, ConvTranspose
from workbench._pruning.refit import Linear, Norm

_BATCH = 64
# A prime, so that a layer that reads only some of the samples, as an expert does, rarely gets a multiple of it.
_PROBE_SAMPLES = 13
# With fewer layers, running from the input costs less than a copy of the module for each batch.
_MIN_LAYERS_TO_PAUSE = 12


def _stop_forward(*_: object) -> None:
    raise StopForward


class ModuleParts:
    """The parts of a module that a refit can fit, with their inputs and the module's outputs.

    A weight that is tied, used twice or only looked up is left out, since a fit to one use would spoil the others.
    """

    def __init__(self, module_info: ModuleInfo, module_traits: ModuleTraits, x: NDArray[Any]) -> None:
        self._outline = module_info.outline
        self._runner = Runner(module_info, module_info.start, module_traits)
        self._norms = {path: layer for path, layer in self._runner.module.named_modules() if isinstance(layer, NORMS)}
        recorded = self._record_inputs(x[np.arange(_PROBE_SAMPLES) % len(x)])
        self.parts = list(self._parts({name: calls[0] for name, calls in recorded.items() if len(calls) == 1}))
        # Random draws and compiled code set global state, which a paused pass would leave set.
        can_pause = module_traits.rng_use[False] == "none" and not module_traits.calls_compiled_code
        is_deep = len(self.parts) >= _MIN_LAYERS_TO_PAUSE
        self._paused_passes = PausedPasses(self._runner, self.parts, _BATCH) if can_pause and is_deep else None

    def _record_inputs(self, x: NDArray[Any], only: str | None = None) -> dict[str, list[torch.Tensor]]:
        """Run the module, and return each layer's inputs by call. With `only`, just that layer's are recorded."""
        module = self._runner.module
        layers = [(slot, tensor_at(module, slot)) for slot in self._outline.layers if only in (None, slot.name)]
        with torch.inference_mode(False), ExitStack() as stack:
            recorder = stack.enter_context(closing(InputRecorder(module, layers, inputs=True)))
            for path, norm in self._norms.items():
                if only in (None, path) and norm.running_mean is not None:

                    def record(_: nn.Module, args: tuple[torch.Tensor, ...], path: str = path) -> None:
                        recorder.calls[path].append(args[0].detach().movedim(1, -1))

                    stack.callback(norm.register_forward_pre_hook(record).remove)
            if only is not None and any(part.name == only for part in self.parts):  # It is called just once.
                path = only if only in self._norms else layers[0][0].paths[0].rpartition(".")[0]
                stack.callback(module.get_submodule(path).register_forward_hook(_stop_forward).remove)
            with suppress(StopForward):
                self._runner.predict(unlabelled(x), with_hooks=True)
        return recorder.calls

    def _parts(self, inputs: dict[str, torch.Tensor]) -> Iterator[Linear | Norm]:
        slots = {slot.name: slot for slot in self._outline.slots}
        for name, x in inputs.items():
            if name in self._norms:
                mean = f"{name}.running_mean".lstrip("."), Buffer.WEIGHTS
                variance = f"{name}.running_var".lstrip("."), Buffer.WEIGHTS
                yield Norm(name, tuple(x.shape[1:]), mean, variance, self._norms[name].eps)
            elif len(slots[name].paths) == 1 and (layer := self._linear(slots[name], x)) is not None:
                yield layer

    def _linear(self, slot: Slot, x: torch.Tensor) -> Linear | None:
        path, _, leaf = slot.paths[0].rpartition(".")
        owner = self._runner.module.get_submodule(path)
        bias_path = f"{path}.{leaf.replace('weight', 'bias')}".lstrip(".")
        bias_key = next(
            (
                (other.name, Buffer.WEIGHTS)
                for other in self._outline.slots
                if other.paths == (bias_path,) and other.learns
            ),
            None,
        )
        if not isinstance(owner, CONVOLUTIONS):  # The batch may lie along any axis but the last.
            rows, remainder = divmod(x.numel() // x.shape[-1], _PROBE_SAMPLES)
            return None if remainder else Linear(slot.name, (rows, x.shape[-1]), (), bias_key, False)
        options = {name: getattr(owner, name) for name in ("stride", "dilation", "groups")}
        options |= {"output_padding": owner.output_padding} if owner.transposed else {}
        is_stock = type(owner).forward.__module__.startswith("torch.") and owner.padding_mode == "zeros"
        if not is_stock or len(x) != _PROBE_SAMPLES:
            return None
        padding: Any = 0 if owner.padding == "valid" else owner.padding
        op = (ConvTranspose if owner.transposed else Conv)(
            owner.out_channels, owner.kernel_size, padding=padding, **options
        )
        return Linear(
            slot.name, tuple(x.shape[1:]), Node(slot.name, op, [Node.input(x.shape[1:])]).axes, bias_key, False
        )

    def inputs(self, params: Params, name: str, x: NDArray[Any], rows: slice) -> Floats:
        batches: list[Floats] = []
        is_loaded = False
        for start in range(rows.start, rows.stop, _BATCH):
            batch = range(start, min(start + _BATCH, rows.stop))
            found = self._paused_passes.inputs(params, name, x, batch) if self._paused_passes else []
            if not found:
                if not is_loaded:
                    load_params(self._runner.module, self._outline, params)
                    is_loaded = True
                found = self._record_inputs(x[batch.start : batch.stop], name)[name]
            batches += map(as_array, found)
        if not batches:  # An embedding, for one, has no input channels.
            return np.ones((1, params[name][Buffer.WEIGHTS].shape[-1]), np.float32)
        return np.concatenate([inputs.reshape(-1, inputs.shape[-1]) for inputs in batches])

    def outputs(self, params: Params, x: NDArray[Any], rows: slice) -> Floats:
        x = x[rows]
        load_params(self._runner.module, self._outline, params)
        return np.concatenate(
            [self._runner.predict(unlabelled(x[at : at + _BATCH])) for at in range(0, len(x), _BATCH)]
        )
