"""A forward pass that can pause before a layer, and resume once that layer has its final weights."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn


class StopForward(BaseException):
    """Ends a forward pass that has reached the layer in question. A user's `except Exception` does not catch it."""


class LayerCall(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class PausedPass:
    """A forward pass that pauses before each layer of `paths`.

    No other pass may use `module`, since a forward may keep values on itself. Python can suspend arbitrary code only in
    a thread. That thread and the caller's take turns, and never run at once.
    """

    def __init__(self, module: nn.Module, paths: Collection[str], forward: Callable[[], object]) -> None:
        self.module = module
        self._calls: SimpleQueue[LayerCall | None] = SimpleQueue()
        self._resume: SimpleQueue[bool] = SimpleQueue()
        for path in paths:
            module.get_submodule(path).register_forward_pre_hook(
                partial(self._pause, path), with_kwargs=True, prepend=True
            )
        self._thread = threading.Thread(target=self._run, args=(forward,), daemon=True)
        self._thread.start()
        self.call = self._calls.get()
        """The call that the pass is about to make, or None once it has ended."""

    def _run(self, forward: Callable[[], object]) -> None:
        torch.get_num_threads()  # A new thread takes on the process's thread count only when asked.
        try:
            with suppress(StopForward, ValueError):  # The caller then runs from the input, and meets the error itself.
                forward()
        finally:
            self._calls.put(None)

    def _pause(self, path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls.put(LayerCall(path, args, kwargs))
        if not self._resume.get():
            self._resume.put(False)  # This stops the next layer too, in case the forward catches even StopForward.
            raise StopForward

    def advance(self) -> None:
        self._resume.put(True)
        self.call = self._calls.get()

    def close(self) -> None:
        self._resume.put(False)
        self._thread.join()
