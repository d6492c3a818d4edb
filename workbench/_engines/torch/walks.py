"""Finds what a module's parts read, one part after another, in time that is linear in their number."""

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
from workbench._engines.torch.modes import without_autocast
from workbench._engines.torch.paused import Call, PausedPass
from workbench._engines.torch.probes import Watcher, is_read
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import copy_in, load_params, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Buffer, Params
from workbench._pruning.refit import Linear, Norm

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_MOST_PAUSED = 288
_MOST_PAUSED_VALUES = 2**26


class Walks:
    """A paused pass for each batch and set of numbers, so that no part needs those before it to run again."""

    def __init__(self, runner: Runner, parts: list[Linear | Norm], batch_size: int) -> None:
        self._runner = runner
        module = runner.module
        outline = runner.held.outline
        self._layers = {slot.name: slot for slot in outline.layers}
        paths = {it.name: it.name if isinstance(it, Norm) else self._layers[it.name].paths[0] for it in parts}
        self._owners = {name: owner for name, path in paths.items() if (owner := _owner(module, path))}
        self._places = {owner: place for place, owner in enumerate(dict.fromkeys(self._owners.values()))}
        self._slots: dict[str, list[Slot]] = defaultdict(list)
        for slot in outline.slots:
            self._slots[_owner(module, slot.paths[0])].append(slot)
        values = batch_size * max(math.prod(it.input_shape) for it in parts)
        self._room = min(_MOST_PAUSED, _MOST_PAUSED_VALUES // values)
        self._loaded: dict[int, tuple[Params, nn.Module]] = {}
        self._passes: dict[tuple[int, int, range], tuple[NDArray[Any], PausedPass]] = {}
        """By the ids of the numbers and the samples. Those are kept, so that nothing else can get their ids."""
        weakref.finalize(self, _close, self._passes.values())

    def reads(self, params: Params, name: str, x: NDArray[Any], batch: range) -> list[torch.Tensor]:
        """What that part reads; nothing if it must be found by a run from the input."""
        key = id(params), id(x), batch
        if (owner := self._owners.get(name)) is None or (key not in self._passes and len(self._passes) >= self._room):
            return []
        if key in self._passes and self._has_passed(self._passes[key][1], owner):
            self._passes.pop(key)[1].close()
        with torch.inference_mode(False):
            if key not in self._passes:
                self._passes[key] = x, self._started(params, x[batch.start : batch.stop])
            paused = self._passes[key][1]
            while (call := paused.call) is not None:
                if call.path == owner:
                    return self._read(params, name, call)
                self._load(paused.module, call.path, params)
                paused.advance()
        return []

    def _has_passed(self, paused: PausedPass, owner: str) -> bool:
        return paused.call is None or self._places[paused.call.path] > self._places[owner]

    def _started(self, params: Params, x: NDArray[Any]) -> PausedPass:
        module = self._module_with(params)
        runner = copy.copy(self._runner)
        runner.module = copy_of(module, shares_parameters=True)
        samples, _ = runner.upload(unlabelled(x), slice(None))
        return PausedPass(runner.module, self._places, lambda: runner.call(samples))

    def _module_with(self, params: Params) -> nn.Module:
        """Its parameters need no gradients, so that a pass keeps only the values that it will read again."""
        if id(params) not in self._loaded:
            self._runner.set_training(False)
            module = copy_of(self._runner.module).requires_grad_(False)
            self._loaded[id(params)] = params, load_params(module, self._runner.held.outline, params)
        return self._loaded[id(params)][1]

    def _load(self, module: nn.Module, owner: str, params: Params) -> None:
        for slot in self._slots[owner]:
            copy_in(slot, tensor_at(module, slot), params[slot.name][Buffer.WEIGHTS])

    @without_autocast()
    def _read(self, params: Params, name: str, call: Call) -> list[torch.Tensor]:
        """A layer with weights is tried aside, since its pass must wait for the refit of those weights."""
        if name not in self._layers:
            return [call.args[0].movedim(1, -1).clone()] if call.path == name and call.args else []
        module = self._module_with(params)
        slot = self._layers[name]
        self._load(module, call.path, params)
        layer = module.get_submodule(call.path)
        with torch.enable_grad(), closing(Watcher(layer, [(slot, tensor_at(module, slot))], inputs=True)) as watcher:
            layer(*(it.clone() if isinstance(it, torch.Tensor) else it for it in call.args), **call.kwargs)
        return watcher.calls[name]


def _close(passes: Iterable[tuple[object, PausedPass]]) -> None:
    for _, paused in passes:
        paused.close()


def _owner(module: nn.Module, path: str) -> str:
    """The path of the outermost layer on that path whose inputs can be read, such as an attention; or else ""."""
    names = path.split(".")
    for count, name in enumerate(names, 1):
        if not isinstance(module := getattr(module, name, None), nn.Module):  # type: ignore[assignment]
            break
        if is_read(module) or isinstance(module, NORMS):
            return ".".join(names[:count])
    return ""
