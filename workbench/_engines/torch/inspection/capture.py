"""Captures a user's module as a `ModuleInfo`: a plain copy, its tensors, and a digest of its code."""

import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType

import numpy as np
import torch

from workbench._checks import flag
from workbench._engines.torch.copies import check_parameters, checked_module, fold_weight_norms, plain_copy
from workbench._engines.torch.module_info import ModuleInfo
from workbench._engines.torch.runner import check_device
from workbench._engines.torch.tensors import check_no_shared_memory, embeddings_of, outline_of, params_of
from workbench._graph.store import Buffer
from workbench._notices import quoted, warn

_INPUT_DTYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_PLAIN = (bool, int, float, str, type(None))


def capture_module(module: object, device: object, channels_first: object, input_dtype: object) -> ModuleInfo:
    original = checked_module("module", module)
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device ({device!r:.60}) must be a name such as 'cpu', 'cuda' or 'mps', or a torch.device")
    target = check_device(str(device))
    channels_first = flag("channels_first", channels_first)
    dtype = torch.float32 if input_dtype is None else input_dtype
    if not isinstance(dtype, torch.dtype) or dtype not in _INPUT_DTYPES:
        raise (ValueError if isinstance(dtype, torch.dtype) else TypeError)(
            f"input_dtype ({dtype!r:.60}) must be torch.float32, in which the module trains, or an integer type "
            "such as torch.int64"
        )
    check_parameters(original)
    check_no_shared_memory(original)
    with torch.inference_mode(False):
        copied, weight_normed = plain_copy(original, keeps_wrappers=True)
        weight_normed |= fold_weight_norms(copied)
    copied.zero_grad()
    outline = outline_of(copied)
    start = params_of(copied, outline)
    for slot in outline.slots:
        if slot.learns and not np.isfinite(start[slot.name][Buffer.WEIGHTS]).all():
            raise ValueError(f"module must be finite, but {slot.paths[0]!r} holds NaN or infinity")
    if names := [name for name, layer in copied.named_modules() if layer in weight_normed]:
        warn(f"the weight norm of {quoted(names)} is multiplied in: those weights train, and come back, as plain ones")
    device_name = "cpu" if target.type == "cpu" else str(target)
    dtype_name = str(dtype).removeprefix("torch.")
    embeddings = tuple(embeddings_of(copied, outline))
    return ModuleInfo(copied, outline, start, _digest(copied), channels_first, dtype_name, device_name, embeddings)


def _digest(module: torch.nn.Module) -> str:
    """A digest of the code and settings, by which a folder of runs tells modules with the same tensors apart."""
    layers = [[name, type(layer).__name__, *_settings(layer)] for name, layer in module.named_modules()]
    classes = dict.fromkeys(cls for layer in module.modules() for cls in type(layer).__mro__)
    user_classes = [
        cls for cls in classes if cls.__module__.partition(".")[0] not in ("torch", "builtins", "abc", "typing")
    ]
    code = [_source_of(member) for cls in user_classes for member in vars(cls).values() if inspect.isfunction(member)]
    return hashlib.sha256(repr([layers, code]).encode()).hexdigest()


def _settings(layer: torch.nn.Module) -> Iterator[tuple[str, object]]:
    for name, value in sorted(vars(layer).items()):
        if name.startswith("_") or name == "training":
            continue
        if all(isinstance(item, _PLAIN) for item in (value if isinstance(value, tuple | list) else [value])):
            yield name, value
        elif inspect.isroutine(value):
            yield name, value.__name__


def _source_of(function: object) -> object:
    try:
        return inspect.getsource(function)  # type: ignore[arg-type]
    except OSError:  # It was typed at a prompt.
        return compiled_code(function.__code__)  # type: ignore[attr-defined]


def compiled_code(code: CodeType) -> object:
    constants = [compiled_code(constant) if isinstance(constant, CodeType) else constant for constant in code.co_consts]
    return code.co_code, code.co_names, [constant for constant in constants if not isinstance(constant, frozenset)]
