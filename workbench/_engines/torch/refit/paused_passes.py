"""Finds the inputs of a module's parts, one part after another, in time that is linear in their number."""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from workbench._data.part import unlabelled
from workbench._engines.torch.copies import copy_of
from workbench._engines.torch.layer_inputs import reader_of
from workbench._engines.torch.modes import without_autocast
from workbench._engines.torch.probes import InputRecorder
from workbench._engines.torch.refit.paused_forward import LayerCall, PausedPass
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import copy_in, load_params, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Buffer, Params
from workbench._pruning.refit import Linear, Norm

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_MAX_PASSES = 288
_MAX_PAUSED_VALUES = 2**26


class PausedPasses:
    """Keeps a paused pass for each batch and set of weights, so that no part needs those before it to run again."""

    def __init__(self, runner: Runner, parts: list[Linear | Norm], batch_size: int) -> None:
        self._runner = runner
        module = runner.module
        outline = runner.module_info.outline
        self._layers = {slot.name: slot for slot in outline.layers}
        paths = {part.name: part.name if isinstance(part, Norm) else self._layers[part.name].paths[0] for part in parts}
        self._owners = {name: owner for name, path in paths.items() if (owner := _owner(module, path))}
        """For each part, the path of the layer before which a pass must pause."""
        self._order = {owner: index for index, owner in enumerate(dict.fromkeys(self._owners.values()))}
        self._slots: dict[str, list[Slot]] = defaultdict(list)
        for slot in outline.slots:
            self._slots[_owner(module, slot.paths[0])].append(slot)
        values = batch_size * max(math.prod(part.input_shape) for part in parts)
        self._capacity = min(_MAX_PASSES, _MAX_PAUSED_VALUES // values)
        self._loaded: dict[int, tuple[Params, nn.Module]] = {}
        self._passes: dict[tuple[int, int, range], tuple[NDArray[Any], PausedPass]] = {}
        """The passes, by the ids of their weights and samples. Those are kept alive, so that no id is reused."""
        weakref.finalize(self, _close, self._passes.values())

    def inputs(self, params: Params, name: str, x: NDArray[Any], batch: range) -> list[torch.Tensor]:
        """The inputs of the named part. The list is empty if they must be found by a run from the module's input."""
        key = id(params), id(x), batch
        owner = self._owners.get(name)
        if owner is None or (key not in self._passes and len(self._passes) >= self._capacity):
            return []
        if key in self._passes and self._has_passed(self._passes[key][1], owner):
            self._passes.pop(key)[1].close()
        with torch.inference_mode(False):
            if key not in self._passes:
                self._passes[key] = x, self._start(params, x[batch.start : batch.stop])
            paused = self._passes[key][1]
            while (call := paused.call) is not None:
                if call.path == owner:
                    return self._inputs_of(params, name, call)
                self._load(paused.module, call.path, params)
                paused.advance()
        return []

    def _has_passed(self, paused: PausedPass, owner: str) -> bool:
        return paused.call is None or self._order[paused.call.path] > self._order[owner]

    def _start(self, params: Params, x: NDArray[Any]) -> PausedPass:
        module = self._module_with(params)
        runner = copy.copy(self._runner)
        runner.module = copy_of(module, shares_parameters=True)
        samples, _ = runner.upload(unlabelled(x), slice(None))
        return PausedPass(runner.module, self._order, lambda: runner.call(samples))

    def _module_with(self, params: Params) -> nn.Module:
        """A copy of the module with those weights. It needs no gradients, so a pass keeps only what it reads again."""
        if id(params) not in self._loaded:
            self._runner.set_training(False)
            module = copy_of(self._runner.module).requires_grad_(False)
            self._loaded[id(params)] = params, load_params(module, self._runner.module_info.outline, params)
        return self._loaded[id(params)][1]

    def _load(self, module: nn.Module, owner: str, params: Params) -> None:
        for slot in self._slots[owner]:
            copy_in(slot, tensor_at(module, slot), params[slot.name][Buffer.WEIGHTS])

    @without_autocast()
    def _inputs_of(self, params: Params, name: str, call: LayerCall) -> list[torch.Tensor]:
        """The inputs of a paused call. A layer with weights is run apart, as its pass must wait for their refit."""
        if name not in self._layers:
            return [call.args[0].movedim(1, -1).clone()] if call.path == name and call.args else []
        module = self._module_with(params)
        slot = self._layers[name]
        self._load(module, call.path, params)
        layer = module.get_submodule(call.path)
        with (
            torch.enable_grad(),
            closing(InputRecorder(layer, [(slot, tensor_at(module, slot))], inputs=True)) as recorder,
        ):
            layer(
                *(argument.clone() if isinstance(argument, torch.Tensor) else argument for argument in call.args),
                **call.kwargs,
            )
        return recorder.calls[name]


def _close(passes: Iterable[tuple[object, PausedPass]]) -> None:
    for _, paused in passes:
        paused.close()


def _owner(module: nn.Module, path: str) -> str:
    """The outermost layer on a path whose inputs can be read, such as an attention layer. It is "" if there is none."""
    names = path.split(".")
    for count, name in enumerate(names, 1):
        if not isinstance(module := getattr(module, name, None), nn.Module):  # type: ignore[assignment]
            break
        if reader_of(module) or isinstance(module, NORMS):
            return ".".join(names[:count])
    return ""
