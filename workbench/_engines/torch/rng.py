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
_global_rng_lock = Lock()


def seed_of(*keys: int) -> int:
    return int(np.random.SeedSequence([_STREAM, *keys]).generate_state(1)[0])


@contextmanager
def seeded_global_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for a while, for code that can draw from no other.

    Another thread that draws meanwhile takes these numbers.
    """
    accelerator = None if device.type == "cpu" else getattr(torch, device.type, None)
    with _global_rng_lock:
        cpu_state = torch.get_rng_state()
        device_state = accelerator and accelerator.get_rng_state(device)
        try:
            torch.default_generator.manual_seed(seed)
            if accelerator:
                accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
            yield
        finally:
            torch.set_rng_state(cpu_state)
            if accelerator:
                accelerator.set_rng_state(device_state, device)


@functools.cache
def _is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


@functools.cache
def _argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]  # noqa: SLF001


@functools.cache
def _overload_with_generator(operation: Any) -> Any:
    """The overload of an operation that takes the same arguments and a generator, if there is one."""
    packet = operation.overloadpacket
    wanted = {*_argument_names(operation), "generator"}
    candidates = (operation, *(getattr(packet, name) for name in packet.overloads()))
    return next((overload for overload in candidates if set(_argument_names(overload)) == wanted), None)


class DrawCounter(TorchDispatchMode):
    """Counts this thread's operations that draw from a global generator."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise its first use imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func):
            return func(*args, **kwargs)
        names = _argument_names(func)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        # Attention and cuDNN's recurrences are marked as random even where they drop nothing.
        drops_nothing = any(name in names and not arguments.get(name) for name in ("dropout_p", "dropout"))
        is_inference = "dropout" in names and arguments.get("train") is False
        if arguments.get("generator") is not None or drops_nothing or is_inference:
            return func(*args, **kwargs)
        self.draws += 1
        return self._draw(func, args, kwargs)

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class PrivateRng(DrawCounter):  # type: ignore[no-untyped-call]
    """Gives this thread's random operations on the CPU a generator, so that other threads may use PyTorch's."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (overload := _overload_with_generator(func)) is not None:
            return overload(*args, **kwargs | {"generator": self._generator})
        seed = int(torch.randint(2**31, (), generator=self._generator, device="cpu"))
        with seeded_global_rng(seed, torch.device("cpu")):
            return func(*args, **kwargs)
