"""Gives a module the random numbers of a seed and a step, and leaves PyTorch's own generator as it was."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench._forking import Lock

_STREAM = 0x7061CE
_swapping = Lock()


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence([_STREAM, *numbers]).generate_state(1)[0])


@contextmanager
def swapped_in(seed: int, device: torch.device) -> Iterator[None]:
    """For what can only draw from the global generators. Another thread that draws meanwhile takes these numbers."""
    accelerator = None if device.type == "cpu" else getattr(torch, device.type, None)
    with _swapping:
        on_cpu = torch.get_rng_state()
        on_device = accelerator and accelerator.get_rng_state(device)
        try:
            torch.default_generator.manual_seed(seed)
            if accelerator:
                accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
            yield
        finally:
            torch.set_rng_state(on_cpu)
            if accelerator:
                accelerator.set_rng_state(on_device, device)


@functools.cache
def _is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


@functools.cache
def _argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]  # noqa: SLF001


@functools.cache
def _taking_generator(operation: Any) -> Any:
    """The form of the operation that has the same arguments and a generator, if there is one."""
    family = operation.overloadpacket
    wanted = {*_argument_names(operation), "generator"}
    forms = (operation, *(getattr(family, name) for name in family.overloads()))
    return next((form for form in forms if set(_argument_names(form)) == wanted), None)


class PrivateDraws(TorchDispatchMode):
    """Hands this thread's random operations on the CPU a generator, so that other threads may use PyTorch's."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)
        self.draws = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise its first use imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func):
            return func(*args, **kwargs)
        names = _argument_names(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("generator") is not None or ("dropout_p" in names and not given.get("dropout_p")):
            return func(*args, **kwargs)
        self.draws += 1
        if (form := _taking_generator(func)) is not None:
            return form(*args, **kwargs | {"generator": self._generator})
        with swapped_in(int(torch.randint(2**31, (), generator=self._generator)), torch.device("cpu")):
            return func(*args, **kwargs)
