"""Locks and hooks that survive a fork. A child has only the thread that forked, so other threads' locks stay held."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

_Owner = TypeVar("_Owner")

_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def around_fork(**hooks: Callable[[], object]) -> None:
    """Register the hooks with `os.register_at_fork`, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def repair_after_fork(owner: _Owner, repair: Callable[[_Owner], object]) -> None:
    """Have every forked child call `repair(owner)`, for as long as the owner lives."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


around_fork(after_in_child=_repair_all)


class Lock:
    """A lock that is free in a forked child. What it guards must be usable after work that was cut short."""

    def __init__(self) -> None:
        self._renew()
        repair_after_fork(self, Lock._renew)

    def _renew(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._lock.locked():  # It is not, if this very thread forked while it held it.
            self._lock.release()


if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """A cached property without the lock that all instances share in Python 3.11, and later versions drop."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = contextlib.nullcontext()
