"""The PyTorch operations that can be imported, with modules, functions and methods brought to one form."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from workbench._interop.torch.activations import ACTIVATIONS

# Each kind's options after the input, in the functional form's order and with its defaults. The modules keep the same
# options in attributes of the same names.
_OPTIONS: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    "conv": {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "batch_norm": {
        "running_mean": None,
        "running_var": None,
        "weight": None,
        "bias": None,
        "training": False,
        "momentum": 0.1,
        "eps": 1e-5,
    },
    "max_pool": {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False},
    "avg_pool": {
        "kernel_size": None,
        "stride": None,
        "padding": 0,
        "ceil_mode": False,
        "count_include_pad": True,
        "divisor_override": None,
    },
    "adaptive_avg_pool": {"output_size": None},
    **{it.function: it.options for it in ACTIVATIONS.values()},
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "pad": {"pad": None, "mode": "constant", "value": None},
    "mean": {"dim": None, "keepdim": False},
    "add": {"other": None, "alpha": 1},
    "reshape": {},
    "permute": {},
    "identity": {},
    "clone": {},
}

_Kind = tuple[str, int | None]  # With the number of spatial axes, where the name fixes it.

_MODULES: dict[type[torch.nn.Module], _Kind] = {
    torch.nn.Linear: ("linear", 0),
    **{it.module: (it.function, None) for it in ACTIVATIONS.values()},
    torch.nn.Dropout: ("dropout", None),
    torch.nn.Flatten: ("reshape", None),
    torch.nn.Identity: ("identity", None),
}
_MODULES |= {
    getattr(torch.nn, f"{stem}{rank}d"): (kind, rank if kind not in ("batch_norm", "pad") else None)
    for rank in (1, 2, 3)
    for stem, kind in {
        "Conv": "conv",
        "BatchNorm": "batch_norm",
        "MaxPool": "max_pool",
        "AvgPool": "avg_pool",
        "AdaptiveAvgPool": "adaptive_avg_pool",
        "ConstantPad": "pad",
    }.items()
}

# By the name of a function in torch or torch.nn.functional, or of a tensor's method.
_NAMES: dict[str, _Kind] = {
    "linear": ("linear", 0),
    **{f"{kind}{n}d": (kind, n) for kind in ("conv", "max_pool", "avg_pool", "adaptive_avg_pool") for n in (1, 2, 3)},
    **{kind: (kind, None) for kind in ("batch_norm", "dropout", "pad", "mean", "clone")},
    **{it.function + mark: (it.function, None) for it in ACTIVATIONS.values() for mark in ("", "_")},
    **dict.fromkeys(("add", "add_"), ("add", None)),
    **dict.fromkeys(("flatten", "view", "reshape", "squeeze"), ("reshape", None)),
    **dict.fromkeys(("permute", "transpose", "movedim"), ("permute", None)),
    **dict.fromkeys(("contiguous", "float"), ("identity", None)),
}

_FUNCTIONS: dict[Any, str] = {operator.add: "add", operator.iadd: "add_"} | {
    getattr(namespace, name): name
    for name in _NAMES
    for namespace in (F, torch)
    # torch.batch_norm takes its arguments in another order.
    if callable(getattr(namespace, name, None)) and (namespace, name) != (torch, "batch_norm")
}

_SYMBOLS = {"add": "+", "iadd": "+=", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@", "getitem": "[...]"}
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}


@dataclass(frozen=True)
class Operation:
    """One supported call. `options` may still hold graph nodes."""

    kind: str
    rank: int | None
    source: Any
    options: dict[str, Any]

    @property
    def in_place(self) -> bool:
        return bool(self.options.get("inplace"))


def module_kind(module: torch.nn.Module) -> _Kind | None:
    """What a module computes, if it is a supported one or a subclass that computes the same."""
    for base in type(module).__mro__:
        if base in _MODULES:
            methods = [name for name in ("forward", "_conv_forward") if hasattr(base, name)]
            unchanged = all(getattr(getattr(module, name), "__func__", None) is getattr(base, name) for name in methods)
            return _MODULES[base] if unchanged else None
    return None


def recognise(node: fx.Node, root: torch.nn.Module) -> Operation | None:
    """The operation that a node performs, or None if it is not supported."""
    given = {_SPELLINGS.get(key, key): value for key, value in node.kwargs.items()}
    source = node.args[0] if node.args else given.pop("input", None)
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        if (found := module_kind(module)) is None:
            return None
        options = {key: getattr(module, key, default) for key, default in _OPTIONS[found[0]].items()}
        options |= {"training": True, "mode": getattr(module, "padding_mode", "zeros")}
        if found[0] == "pad":
            options |= {"pad": module.padding, "mode": "constant"}
        return Operation(*found, source, options)
    name = str(node.target) if node.op == "call_method" else _FUNCTIONS.get(node.target, "")
    if name not in _NAMES or given.get("out") is not None:
        return None
    kind, rank = _NAMES[name]
    options = _OPTIONS[kind] | dict(zip(_OPTIONS[kind], node.args[1:], strict=False)) | given
    return Operation(kind, rank, source, options | ({"inplace": True} if name.endswith("_") else {}))


def describe(node: fx.Node, root: torch.nn.Module) -> str:
    """An operation as its author would recognise it."""
    if node.op == "call_module":
        return type(root.get_submodule(str(node.target))).__name__
    if node.op == "call_method":
        return f"Tensor.{node.target}"
    if node.target is getattr:
        return f"Tensor.{node.args[1]}"
    name = getattr(node.target, "__name__", str(node.target))
    return f"{name} ({_SYMBOLS[name]})" if name in _SYMBOLS and node.target is getattr(operator, name) else name
