"""Private copies of a user's module."""

import copy
import functools
import inspect
import operator
from typing import Any

import torch
from torch.nn.utils import parametrize, prune
from torch.nn.utils.weight_norm import WeightNorm


def checked_module(name: str, module: object) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not a state dict or a path; got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{name} must be an ordinary torch.nn.Module; the layers of TorchScript modules cannot be read")
    return module


def check_parameters(module: torch.nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"parameter {name!r} has no values yet: run or load the module first")
        if tensor.is_complex():
            raise ValueError(f"parameter {name!r} is complex; only real numbers are supported")


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside torch.compile and DataParallel, which change how it runs but not what it computes."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")  # noqa: SLF001
    return module if inner is None else unwrapped(inner)


def bypass_wrappers(module: torch.nn.Module) -> None:
    """Make a private copy call the layers inside its wrappers directly. Their paths stay as they are."""
    for layer in module.modules():
        if (inner := unwrapped(layer)) is not layer:
            vars(layer)["forward"] = functools.partial(operator.call, inner)


def without_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    """A copy of the module without any wrappers, so that its layers have their plain paths."""
    module = copy_of(unwrapped(module))
    for layer in list(module.modules()):
        layer._modules.update({name: unwrapped(child) for name, child in layer.named_children()})  # noqa: SLF001
    return module


def plain_path(module: torch.nn.Module, path: str) -> str:
    """The path without the `_orig_mod` and `module` that wrappers add, whether or not it is wrapped at present."""
    kept = []
    for part in path.split("."):
        child = unwrapped(module)._modules.get(part)  # noqa: SLF001
        if child is not None or part not in ("_orig_mod", "module"):
            kept.append(part)
            module = module if child is None else child
    return ".".join(kept)


def pre_hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks that run before the module's forward."""
    return list(module._forward_pre_hooks.values())  # noqa: SLF001


def copy_of(module: torch.nn.Module, *, shares_parameters: bool = False) -> torch.nn.Module:
    # deepcopy refuses tensors with a history, and pruning leaves one in place of each weight.
    values = (value for child in module.modules() for value in (*vars(child).values(), *child.buffers(recurse=False)))
    tensors = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    memo = {
        id(tensor): tensor.detach().clone()
        for tensor in tensors
        if isinstance(tensor, torch.Tensor) and not tensor.is_leaf
    }
    memo |= {id(parameter): parameter for parameter in module.parameters() if shares_parameters}
    try:
        copied = copy.deepcopy(module, memo)
        for child in copied.modules():
            _rebind_compiled_methods(child, memo)
            if isinstance(child, torch.nn.RNNBase) and not shares_parameters:
                child.flatten_parameters()  # cuDNN wants its weights in one block, which a copy splits up.
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"cannot use the module, as copy.deepcopy fails on it: {error}") from error
    return copied


def _rebind_compiled_methods(layer: torch.nn.Module, memo: dict[int, Any]) -> None:
    """Bind such methods to the copy. After `self.forward = torch.compile(self.forward)` it would call the original."""
    for name, value in list(vars(layer).items()):
        is_compiled = inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")
        if is_compiled and inspect.ismethod(method := inspect.unwrap(value)) and unwrapped(layer) is layer:
            vars(layer)[name] = copy.deepcopy(method, memo)


def plain_copy(
    module: torch.nn.Module, *, keeps_wrappers: bool = False
) -> tuple[torch.nn.Module, set[torch.nn.Module]]:
    """A float32 copy on the CPU, and those of its layers that had the older weight_norm.

    That norm and the masks of torch.nn.utils.prune are multiplied into the weights.
    """
    module = copy_of(unwrapped(module))
    weight_normed = set()
    check_parameters(module)
    for child in module.modules():
        for hook in pre_hooks_of(child):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(child, hook._tensor_name)  # type: ignore[no-untyped-call]  # noqa: SLF001
            elif isinstance(hook, WeightNorm):
                learns = getattr(child, f"{hook.name}_v").requires_grad
                getattr(torch.nn.utils.remove_weight_norm(child, hook.name), hook.name).requires_grad_(learns)
                weight_normed.add(child)
    if not keeps_wrappers:
        bypass_wrappers(module)
    return module.cpu().float(), weight_normed


def is_weight_norm(parametrizations: torch.nn.Module) -> bool:
    """Whether the parametrizations of one tensor are just a weight norm."""
    return [type(step).__name__ for step in parametrizations.children()] == ["_WeightNorm"]


@torch.enable_grad()
def fold_weight_norms(module: torch.nn.Module) -> set[torch.nn.Module]:
    """Make plain weights of those that the newer weight_norm computes, and return their layers."""
    folded = set()
    for child in list(filter(parametrize.is_parametrized, module.modules())):
        for name, parametrizations in list(child.get_submodule("parametrizations").named_children()):
            if is_weight_norm(parametrizations):
                # A copy shares its class with the original, and the removal deletes a property of that class.
                cls = type(child)
                child.__class__ = type(cls.__name__, cls.__bases__, dict(vars(cls)))
                value = getattr(child, name)
                parametrize.remove_parametrizations(child, name)
                delattr(child, name)
                child.register_parameter(name, torch.nn.Parameter(value.detach(), value.requires_grad))
                child._load_state_dict_pre_hooks.clear()  # noqa: SLF001
                folded.add(child)
    return folded
