"""Runs a module on a few samples before training, to find its faults early and to learn how it must be handled."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench._data.part import Samples
from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.heads import head_of
from workbench._engines.torch.modes import eagerly
from workbench._engines.torch.module_info import Chance, ModuleInfo, ModuleTraits, same_answers
from workbench._engines.torch.rng import PrivateDraws, swapped_in
from workbench._engines.torch.runner import Runner, check_device
from workbench._engines.torch.settings import calls_compiled_code
from workbench._engines.torch.tensors import as_array, copied_out, tensor_at

_MOST_ANSWERS = 64


def try_out(held: ModuleInfo, samples: Samples, spec: TaskSpec, batch_size: int | None) -> ModuleTraits:
    """Without a `batch_size` it is only to predict."""
    check_device(held.device)
    with torch.inference_mode(False), torch.enable_grad(), eagerly():
        module_traits = _observed(Runner(held, held.start, ModuleTraits()), samples, spec, batch_size)
        module_traits = replace(module_traits, calls_compiled_code=calls_compiled_code(held.module))
        if held.device != "cpu" or not any(len(slot.shape) > 3 for slot in held.outline.layers):
            return module_traits
        try:
            other = _observed(Runner(held, held.start, ModuleTraits(channels_last=True)), samples, spec, batch_size)
        except ValueError:  # as when it calls view() on an image
            return module_traits
    return replace(module_traits, channels_last=same_answers(module_traits.answers, other.answers))


def _observed(runner: Runner, samples: Samples, spec: TaskSpec, batch_size: int | None) -> ModuleTraits:
    # Three is neither a usual batch size nor the one that trains below, so a fixed one shows.
    x, _ = runner.upload(samples, np.arange(3) % len(samples))
    runner.set_training(False)
    with _seeded(runner) as draws:
        with torch.no_grad():
            outputs = runner.call(x)
        runner.module_traits = replace(runner.module_traits, output_shape=tuple(outputs.shape[1:]))
        head, takes_log = head_of(runner, x, spec)
    is_random = bool(draws and draws.draws)
    answers = as_array(outputs).ravel()[:: max(1, outputs.numel() // _MOST_ANSWERS)].copy()

    chances: dict[bool, Chance] = {False: "global" if draws is None else "private" if is_random else "none"}
    module_traits = replace(runner.module_traits, heads={False: head}, takes_log={False: takes_log}, chances=chances)
    module_traits = replace(module_traits, answers=answers if chances[False] == "none" else None)
    return module_traits if batch_size is None else _in_training(runner, module_traits, x[: min(2, batch_size)], spec)


def _in_training(runner: Runner, module_traits: ModuleTraits, x: torch.Tensor, spec: TaskSpec) -> ModuleTraits:
    runner.set_training(True)
    with _seeded(runner) as draws:
        outputs = runner.call(x)
        forward = draws.draws if draws else 0
        _check_own_parameters(runner, outputs)
        runner.backward(outputs.sum())
    for slot in runner.held.outline.slots:
        if slot.kind == "buffer":
            copied_out(slot, tensor_at(runner.module, slot))
    # Checkpointing draws again in the backward pass, and gets the same numbers only from the global generator.
    chance: Chance = "global" if draws is None or draws.draws > forward else "private" if forward else "none"
    with _seeded(runner):
        head, takes_log = head_of(runner, x, spec)
    return replace(
        module_traits,
        heads=module_traits.heads | {True: head},
        takes_log=module_traits.takes_log | {True: takes_log},
        chances=module_traits.chances | {True: chance},
    )


def _check_own_parameters(runner: Runner, outputs: torch.Tensor) -> None:
    """A copy of a function still calls the layers of the original, which no step would train and no cut would reach."""
    used: dict[int, torch.Tensor] = {}
    seen = set()
    steps: list[Any] = [outputs.grad_fn]
    while steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [earlier for earlier, _ in step.next_functions]
            if hasattr(step, "variable"):
                used[id(step.variable)] = step.variable
    unused = [(path, it) for path, it in runner.module.named_parameters() if used.pop(id(it), None) is None]
    for path, own in unused:
        if any(own.shape == other.shape and torch.equal(own, other.to(own)) for other in used.values()):
            raise ValueError(
                f"the module's forward reaches {path!r} through a lambda, a closure or a global variable, so a copy "
                "of the module would still use the original's; make that function a method of the module"
            )


def _seeded(runner: Runner) -> AbstractContextManager[PrivateDraws | None]:
    return PrivateDraws(0) if runner.device.type == "cpu" else swapped_in(0, runner.device)
