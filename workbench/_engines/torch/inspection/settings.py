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

from workbench._engines.torch.inspection.capture import compiled_code
from workbench._engines.torch.runner import LIBRARY_FOLDERS
from workbench._engines.torch.tensors import as_array

_LIBRARIES = (*LIBRARY_FOLDERS, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (numbers.Number, str, bytes, type(None), range, slice, enum.Enum, PurePath, np.generic, torch.dtype)
_MODULE_INTERNALS = vars(torch.nn.Module()).keys()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MAX_ITEMS = 64
_MAX_DEPTH = 50

_Settings = Iterator[tuple[str, object]]


def settings_of(module: torch.nn.Module) -> dict[str, str]:
    """A digest of each setting under its path, such as `self.config['dropout']`."""
    return {path: _digest(value) for path, value in _SettingsVisitor().visit(module)}


def calls_compiled_code(module: torch.nn.Module) -> bool:
    """Whether its forward, or a function that it reaches, is decorated with torch.compile."""
    if "torch._dynamo" not in sys.modules:
        return False
    visitor = _SettingsVisitor()
    list(visitor.visit(module))
    return any(
        isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable")
        for value in visitor.seen.values()
    )


def _digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:12]


def _is_user_code(value: object) -> bool:
    """Whether a function, a class or a Python module is the user's own, and not from an installed library."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    python_module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if file := getattr(python_module, "__file__", None):
        return not file.startswith(_LIBRARIES)
    return python_module is None or python_module.__name__ == "__main__"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


class _SettingsVisitor:
    """Visits every value that a module's code can reach, and yields the settings among them.

    An attribute of a class or of a Python module counts only if some code that was reached names it.
    """

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        self._scopes: list[type | ModuleType] = []
        self._names = {"forward", "backward", "train", "__call__"}

    def visit(self, module: torch.nn.Module) -> _Settings:
        for path, layer in module.named_modules():
            yield from self._layer(f"self.{path}".rstrip("."), layer)
        done: set[tuple[object, str]] = set()
        while pending := [
            (scope, name)
            for scope in self._scopes
            for name in sorted(self._names & vars(scope).keys())
            if (scope, name) not in done
        ]:
            done.update(pending)
            for scope, name in pending:
                if name == "__call__" or not name.startswith("__"):
                    yield from self._value(f"{scope.__name__}.{name}", vars(scope)[name], 0)

    def _layer(self, path: str, layer: torch.nn.Module) -> _Settings:
        self.seen[id(layer)] = layer
        self._add_scopes(type(layer))
        is_stock = type(layer).__module__.startswith("torch.")
        attributes = {
            name: value
            for name, value in vars(layer).items()
            if name not in _MODULE_INTERNALS and not (is_stock and name[0] == "_")
        }
        non_persistent = layer._non_persistent_buffers_set  # noqa: SLF001
        attributes |= {name: buffer for name, buffer in layer.named_buffers(recurse=False) if name in non_persistent}
        for name, value in attributes.items():
            yield from self._value(f"{path}.{name}", value, 0)
        if not is_stock or any(getattr(layer, name) for name in _HOOKS):
            hooks = [hook for name in _HOOKS for hook in getattr(layer, name).values()]
            yield from self._value(f"{path}.hooks", hooks, 0)

    def _add_scopes(self, scope: type | ModuleType) -> None:
        scopes = scope.__mro__ if isinstance(scope, type) else [scope]
        self._scopes += [base for base in scopes if base not in self._scopes and _is_user_code(base)]

    def _value(self, path: str, value: object, depth: int) -> _Settings:
        if isinstance(value, _PLAIN):
            yield path, value
        elif isinstance(value, set | frozenset):
            yield path, sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif isinstance(value, torch.Tensor):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It may be sparse, or have no values.
                yield path, as_array(value).tobytes()
        elif isinstance(value, np.ndarray):
            yield path, None if value.dtype.hasobject else value.tobytes()
        elif id(value) not in self.seen and depth < _MAX_DEPTH:
            self.seen[id(value)] = value
            kind, children = self._children(value)
            yield path, kind
            inner = (
                setting for name, child in children.items() for setting in self._value(path + name, child, depth + 1)
            )
            if len(children) <= _MAX_ITEMS:
                yield from inner
            else:
                yield f"{path}[...]", [_digest(setting) for _, setting in inner]

    def _children(self, value: object) -> tuple[object, Mapping[str, object]]:
        """The kind of a value, and the values inside it, each under the suffix for its path."""
        if isinstance(value, Mapping):
            items = {f"[{key!r}]": item for key, item in value.items() if isinstance(key, (*_PLAIN, tuple))}
            return sorted(items), dict(sorted(items.items()))
        if isinstance(value, list | tuple):
            return len(value), {f"[{index}]": item for index, item in enumerate(value)}
        if isinstance(value, type | ModuleType):
            self._add_scopes(value)
            return value.__name__, {}
        if isinstance(value, FunctionType) and _is_user_code(value):
            return value.__name__, self._dependencies(value)
        wrapped = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
        is_cached = hasattr(type(value), "cache_info")
        if inspect.isroutine(value) or isinstance(value, functools.partial | property) or is_cached:
            children = {f".{name}": getattr(value, name) for name in wrapped if hasattr(value, name)}
            return getattr(value, "__name__", None), children
        kind = type(value)
        self._add_scopes(kind)
        # The objects of libraries, such as loggers and generators, hold a state that is no setting.
        is_record = dataclasses.is_dataclass(value) or kind.__name__.endswith(("Namespace", "Config"))
        if not (is_record or _is_user_code(kind) or isinstance(value, torch.nn.Module)):
            return kind.__name__, {}
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        return kind.__name__, {f".{name}": item for name, item in (slots | getattr(value, "__dict__", {})).items()}

    def _dependencies(self, function: FunctionType) -> dict[str, object]:
        """The globals, closure variables, defaults and code that a function depends on."""
        code = function.__code__
        instructions = list(_instructions(code))
        self._names.update(instruction.argval for instruction in instructions if instruction.opcode in dis.hasname)
        names = sorted(
            {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}
            & function.__globals__.keys()
        )
        read = {name: function.__globals__[name] for name in names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                read[name] = cell.cell_contents
        read["defaults"] = function.__defaults__, function.__kwdefaults__
        read[f"code ({sys.implementation.cache_tag})"] = repr(compiled_code(code))
        return {f": {name}": value for name, value in read.items()}
