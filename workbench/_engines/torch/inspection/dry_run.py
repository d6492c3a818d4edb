"""Runs a module on a few samples before training, to find its faults early and to learn how it must be handled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench._data.part import Samples
from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.inspection.heads import head_of
from workbench._engines.torch.inspection.settings import calls_compiled_code
from workbench._engines.torch.modes import eager_mode
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits, RngUse, same_outputs
from workbench._engines.torch.rng import DrawCounter, PrivateRng, seeded_global_rng
from workbench._engines.torch.runner import Runner, check_device
from workbench._engines.torch.tensors import as_array, copy_out, tensor_at
from workbench._graph.store import Floats

_SAMPLE_OUTPUTS = 64


def detect_traits(module_info: ModuleInfo, samples: Samples, spec: TaskSpec, batch_size: int | None) -> ModuleTraits:
    """The traits that a dry run of the module shows. Without a `batch_size`, training mode is not tried."""
    check_device(module_info.device)
    with torch.inference_mode(False), torch.enable_grad(), eager_mode():
        module_traits = _detect(Runner(module_info, module_info.start, ModuleTraits()), samples, spec, batch_size)
        module_traits = replace(module_traits, calls_compiled_code=calls_compiled_code(module_info.module))
        if module_info.device != "cpu":
            return replace(module_traits, sample_outputs=_outputs_on_cpu(module_info, samples, spec))
        if not any(len(slot.shape) > 3 for slot in module_info.outline.layers):
            return module_traits
        try:
            other = _detect(
                Runner(module_info, module_info.start, ModuleTraits(channels_last=True)), samples, spec, batch_size
            )
        except ValueError:  # It may call view() on an image, for one.
            return module_traits
    return replace(module_traits, channels_last=same_outputs(module_traits.sample_outputs, other.sample_outputs))


def _outputs_on_cpu(module_info: ModuleInfo, samples: Samples, spec: TaskSpec) -> Floats | None:
    """The outputs by which a module is recognised. A GPU rounds too coarsely for another device to match its own."""
    runner = Runner(replace(module_info, device="cpu"), module_info.start, ModuleTraits())
    try:
        return _detect(runner, samples, spec, None).sample_outputs
    except ValueError:  # Its forward may need the GPU.
        return None


def _detect(runner: Runner, samples: Samples, spec: TaskSpec, batch_size: int | None) -> ModuleTraits:
    # Three is neither a usual batch size nor the one that trains below, so a fixed one shows.
    x, _ = runner.upload(samples, np.arange(3) % len(samples))
    runner.set_training(False)
    with _seeded(runner) as draws:
        with torch.no_grad():
            outputs = runner.call(x)
        runner.module_traits = replace(runner.module_traits, output_shape=tuple(outputs.shape[1:]))
        head, returns_log = head_of(runner, x, spec)
    rng_use = _rng_use(runner, draws.draws, 0)
    stride = max(1, outputs.numel() // _SAMPLE_OUTPUTS)
    module_traits = replace(
        runner.module_traits,
        heads={False: head},
        returns_log={False: returns_log},
        rng_use={False: rng_use},
        sample_outputs=as_array(outputs).ravel()[::stride].copy() if rng_use == "none" else None,
    )
    return (
        module_traits
        if batch_size is None
        else _with_training_traits(runner, module_traits, x[: min(2, batch_size)], spec)
    )


def _with_training_traits(runner: Runner, module_traits: ModuleTraits, x: torch.Tensor, spec: TaskSpec) -> ModuleTraits:
    runner.set_training(True)
    with _seeded(runner) as draws:
        outputs = runner.call(x)
        forward_draws = draws.draws
        _check_own_parameters(runner, outputs)
        runner.backward(outputs.sum())
    for slot in runner.module_info.outline.slots:
        if slot.kind == "buffer":
            copy_out(slot, tensor_at(runner.module, slot))
    rng_use = _rng_use(runner, forward_draws, draws.draws - forward_draws)
    with _seeded(runner):
        head, returns_log = head_of(runner, x, spec)
    return replace(
        module_traits,
        heads=module_traits.heads | {True: head},
        returns_log=module_traits.returns_log | {True: returns_log},
        rng_use=module_traits.rng_use | {True: rng_use},
    )


def _check_own_parameters(runner: Runner, outputs: torch.Tensor) -> None:
    """Refuse a copy whose functions still call the original's layers, which no step would train and no cut reach."""
    used: dict[int, torch.Tensor] = {}
    seen = set()
    pending: list[Any] = [outputs.grad_fn]
    while pending:
        if (grad_node := pending.pop()) is not None and grad_node not in seen:
            seen.add(grad_node)
            pending += [earlier for earlier, _ in grad_node.next_functions]
            if hasattr(grad_node, "variable"):
                used[id(grad_node.variable)] = grad_node.variable
    unused = [
        (path, parameter)
        for path, parameter in runner.module.named_parameters()
        if used.pop(id(parameter), None) is None
    ]
    for path, parameter in unused:
        if any(
            parameter.shape == other.shape and torch.equal(parameter, other.to(parameter)) for other in used.values()
        ):
            raise ValueError(
                f"the module's forward reaches {path!r} through a lambda, a closure or a global variable, so a copy "
                "of the module would still use the original's; make that function a method of the module"
            )


def _rng_use(runner: Runner, forward_draws: int, backward_draws: int) -> RngUse:
    """A GPU's dropout takes no generator but the global one, and checkpointing draws again from that on any device."""
    if not forward_draws + backward_draws:
        return "none"
    return "global" if backward_draws or runner.device.type != "cpu" else "private"


@contextmanager
def _seeded(runner: Runner) -> Iterator[DrawCounter]:
    if runner.device.type == "cpu":
        with PrivateRng(0) as counter:
            yield counter
    else:
        with seeded_global_rng(0, runner.device), DrawCounter() as counter:
            yield counter
