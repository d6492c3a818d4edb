"""Lists what a module's forward can read besides its saved tensors: attributes, closures, globals and functions."""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch

from workbench._engines.torch.capture import compiled_code
from workbench._engines.torch.runner import LIBRARY_FOLDERS
from workbench._engines.torch.tensors import as_array

_LIBRARIES = (*LIBRARY_FOLDERS, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (numbers.Number, str, bytes, type(None), range, slice, enum.Enum, PurePath, np.generic, torch.dtype)
_BOOKKEEPING = vars(torch.nn.Module()).keys()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MOST_ITEMS = 64
_DEEPEST = 50

_Settings = Iterator[tuple[str, object]]


def settings_of(module: torch.nn.Module) -> dict[str, str]:
    """A digest of each setting under its path, such as `self.config['dropout']`."""
    return {path: _digest(value) for path, value in _Walk().of(module)}


def calls_compiled_code(module: torch.nn.Module) -> bool:
    """Whether its forward, or a function that it reaches, is decorated with torch.compile."""
    if "torch._dynamo" not in sys.modules:
        return False
    list((walk := _Walk()).of(module))
    return any(isinstance(it, FunctionType) and hasattr(it, "_torchdynamo_orig_callable") for it in walk.seen.values())


def _digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:12]


def _is_users(thing: object) -> bool:
    """Of a function, a class or a Python module: whether it was not installed."""
    if isinstance(thing, FunctionType):
        return not thing.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    home = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    if file := getattr(home, "__file__", None):
        return not file.startswith(_LIBRARIES)
    return home is None or home.__name__ == "__main__"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


class _Walk:
    """Of a class or a Python module, only what the code that is reached names is a setting."""

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        self._scopes: list[type | ModuleType] = []
        self._names = {"forward", "backward", "train", "__call__"}

    def of(self, module: torch.nn.Module) -> _Settings:
        for path, layer in module.named_modules():
            yield from self._layer(f"self.{path}".rstrip("."), layer)
        done: set[tuple[object, str]] = set()
        while named := [
            (it, name)
            for it in self._scopes
            for name in sorted(self._names & vars(it).keys())
            if (it, name) not in done
        ]:
            done.update(named)
            for scope, name in named:
                if name == "__call__" or not name.startswith("__"):
                    yield from self._value(f"{scope.__name__}.{name}", vars(scope)[name], 0)

    def _layer(self, path: str, layer: torch.nn.Module) -> _Settings:
        self.seen[id(layer)] = layer
        self._add_scopes(type(layer))
        is_stock = type(layer).__module__.startswith("torch.")
        own = {
            name: it
            for name, it in vars(layer).items()
            if name not in _BOOKKEEPING and not (is_stock and name[0] == "_")
        }
        unsaved = layer._non_persistent_buffers_set  # noqa: SLF001
        own |= {name: it for name, it in layer.named_buffers(recurse=False) if name in unsaved}
        for name, value in own.items():
            yield from self._value(f"{path}.{name}", value, 0)
        if not is_stock or any(getattr(layer, name) for name in _HOOKS):
            hooks = [hook for name in _HOOKS for hook in getattr(layer, name).values()]
            yield from self._value(f"{path}.hooks", hooks, 0)

    def _add_scopes(self, scope: type | ModuleType) -> None:
        scopes = scope.__mro__ if isinstance(scope, type) else [scope]
        self._scopes += [it for it in scopes if it not in self._scopes and _is_users(it)]

    def _value(self, path: str, value: object, depth: int) -> _Settings:
        if isinstance(value, _PLAIN):
            yield path, value
        elif isinstance(value, set | frozenset):
            yield path, sorted(repr(it) for it in value if isinstance(it, _PLAIN))
        elif isinstance(value, torch.Tensor):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It may be sparse, or have no values.
                yield path, as_array(value).tobytes()
        elif isinstance(value, np.ndarray):
            yield path, None if value.dtype.hasobject else value.tobytes()
        elif id(value) not in self.seen and depth < _DEEPEST:
            self.seen[id(value)] = value
            kind, parts = self._parts(value)
            yield path, kind
            inner = (it for name, part in parts.items() for it in self._value(path + name, part, depth + 1))
            yield from inner if len(parts) <= _MOST_ITEMS else [(f"{path}[...]", [_digest(it) for _, it in inner])]

    def _parts(self, value: object) -> tuple[object, Mapping[str, object]]:
        """What kind of thing it is, and what it holds by the ending of each path."""
        if isinstance(value, Mapping):
            items = {f"[{key!r}]": it for key, it in value.items() if isinstance(key, (*_PLAIN, tuple))}
            return sorted(items), dict(sorted(items.items()))
        if isinstance(value, list | tuple):
            return len(value), {f"[{index}]": it for index, it in enumerate(value)}
        if isinstance(value, type | ModuleType):
            self._add_scopes(value)
            return value.__name__, {}
        if isinstance(value, FunctionType) and _is_users(value):
            return value.__name__, self._read_by(value)
        wrapped = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
        if (
            inspect.isroutine(value)
            or isinstance(value, functools.partial | property)
            or hasattr(type(value), "cache_info")
        ):
            return getattr(value, "__name__", None), {
                f".{it}": getattr(value, it) for it in wrapped if hasattr(value, it)
            }
        kind = type(value)
        self._add_scopes(kind)
        # The objects of libraries, such as loggers and generators, hold a state that is no setting.
        is_record = dataclasses.is_dataclass(value) or kind.__name__.endswith(("Namespace", "Config"))
        if not (is_record or _is_users(kind) or isinstance(value, torch.nn.Module)):
            return kind.__name__, {}
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        return kind.__name__, {f".{name}": it for name, it in (slots | getattr(value, "__dict__", {})).items()}

    def _read_by(self, function: FunctionType) -> dict[str, object]:
        code = function.__code__
        instructions = list(_instructions(code))
        self._names.update(it.argval for it in instructions if it.opcode in dis.hasname)
        names = sorted({it.argval for it in instructions if it.opname == "LOAD_GLOBAL"} & function.__globals__.keys())
        read = {name: function.__globals__[name] for name in names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                read[name] = cell.cell_contents
        read["defaults"] = function.__defaults__, function.__kwdefaults__
        read[f"code ({sys.implementation.cache_tag})"] = repr(compiled_code(code))
        return {f": {name}": value for name, value in read.items()}
