"""Runs a module on a few samples before training, to find its faults early and to learn how it must be handled."""

import re
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch

from workbench._data.part import Samples
from workbench._engines.torch.chance import PrivateDraws, swapped_in
from workbench._engines.torch.held import Chance, Habits, Head, HeldModule, same_answers
from workbench._engines.torch.runner import Runner, check_device
from workbench._engines.torch.tensors import as_array, copied_out, tensor_at

_KEEPS_VALUES = re.compile(r"(Squeeze|Unsqueeze|View|UnsafeView|ReshapeAlias|Select|Alias|Clone|ToCopy)Backward\d*")
_HEADS: dict[str, Head] = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
_MOST_ANSWERS = 64


def try_out(held: HeldModule, samples: Samples, batch_size: int | None) -> Habits:
    """Without a `batch_size` it is only to predict."""
    check_device(held.device)
    with torch.inference_mode(False), torch.enable_grad():
        habits = _observed(Runner(held, held.start, Habits()), samples, batch_size)
        if held.device != "cpu" or not any(len(slot.shape) > 3 for slot in held.outline.layers):
            return habits
        try:
            other = _observed(Runner(held, held.start, Habits(channels_last=True)), samples, batch_size)
        except ValueError:  # as when it calls view() on an image
            return habits
    return replace(habits, channels_last=same_answers(habits.answers, other.answers))


def _observed(runner: Runner, samples: Samples, batch_size: int | None) -> Habits:
    # Three is neither a usual batch size nor the one that trains below, so a fixed one shows.
    x, _ = runner.upload(samples, np.arange(3) % len(samples))
    runner.set_training(False)
    if batch_size is None:  # Its head shows in the gradients, which a teacher's parameters may not require.
        for parameter in runner.module.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    with _seeded(runner) as draws:
        with torch.no_grad():
            outputs = runner.call(x)
        runner.habits = replace(runner.habits, output_shape=tuple(outputs.shape[1:]))
        heads = {False: _head_of(runner.call(x))}
    is_random = bool(draws and draws.draws)
    answers = as_array(outputs).ravel()[:: max(1, outputs.numel() // _MOST_ANSWERS)].copy()

    chances: dict[bool, Chance] = {False: "global" if draws is None else "private" if is_random else "none"}
    habits = replace(runner.habits, heads=heads, chances=chances, answers=answers if chances[False] == "none" else None)
    return habits if batch_size is None else _in_training(runner, habits, x[: min(2, batch_size)])


def _in_training(runner: Runner, habits: Habits, x: torch.Tensor) -> Habits:
    runner.set_training(True)
    with _seeded(runner) as draws:
        outputs = runner.call(x)
        forward = draws.draws if draws else 0
        runner.backward(outputs.sum())
    for slot in runner.held.outline.slots:
        if slot.kind == "buffer":
            copied_out(slot, tensor_at(runner.module, slot))
    # Checkpointing draws again in the backward pass, and gets the same numbers only from the global generator.
    chance: Chance = "global" if draws is None or draws.draws > forward else "private" if forward else "none"
    return replace(habits, heads=habits.heads | {True: _head_of(outputs)}, chances=habits.chances | {True: chance})


def _seeded(runner: Runner) -> AbstractContextManager[PrivateDraws | None]:
    return PrivateDraws(0) if runner.device.type == "cpu" else swapped_in(0, runner.device)


def _head_of(outputs: torch.Tensor) -> Head:
    """A log-softmax needs no care: the loss's own leaves it as it is."""
    step = outputs.grad_fn
    while step is not None and _KEEPS_VALUES.fullmatch(step.name()):
        step = step.next_functions[0][0]
    return _HEADS.get(step.name() if step else "", "logits")
