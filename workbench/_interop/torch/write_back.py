"""Writes a network's parameters into the module that it came from, or into one that computes the same way."""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize, prune
from torch.nn.utils.weight_norm import WeightNorm

from workbench import nn
from workbench._engines.torch.copies import copy_of, is_weight_norm, pre_hooks_of, unwrapped
from workbench._engines.torch.modes import with_cpu_as_default, without_autocast
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Buffer, Floats, Params
from workbench._interop.channels_first import Arrays, ChannelsFirstView
from workbench._interop.importing.verification import difference_from
from workbench._interop.torch.importer import ModuleImport
from workbench._interop.torch.trace import evaluate_module, private_copy, user_path
from workbench._ops.feature_order import with_plain_flattens
from workbench._ops.softmax import Softmax


@without_autocast()
@with_cpu_as_default()
def write_into(module: torch.nn.Module, graph: Graph, params: Params) -> None:
    """Write the parameters into the module, but first into a copy, which must then compute what the network does."""
    module_import = ModuleImport(module, graph.input_shape)
    graph, params = with_plain_flattens(graph, checked_parameters(graph, params))
    values = _values(module_import, graph, params)
    scratch = copy_of(unwrapped(module))
    _assign(scratch, values)
    head = None if isinstance(graph.output.op, Softmax) else module_import.imported.head
    expected = dataclasses.replace(module_import.imported, graph=graph, params=params, head=head)
    if difference := difference_from(partial(evaluate_module, private_copy(scratch)), expected):
        raise ValueError(
            f"into must compute what the network does once it has the weights, but {difference}. It is left as it was"
        )
    _assign(unwrapped(module), values)


def _values(module_import: ModuleImport, graph: Graph, params: Params) -> dict[str, Floats]:
    """The new value of each of the module's tensors, by its path."""
    module_graph = module_import.imported.graph
    pairs = _paired([node for node in graph.nodes if node.learns], [node for node in module_graph.nodes if node.learns])
    view = ChannelsFirstView(
        module_graph, {module_node.name: params[network_node.name] for network_node, module_node in pairs}
    )
    values: dict[str, Floats] = {}
    for _, node in pairs:
        arrays = view.arrays(node)
        paths = module_import.weights[node.name].paths
        if isinstance(node.op, nn.BatchNorm):
            arrays = _fold_into_statistics(node.name, node.op, arrays, paths.keys())
        values |= {user_path(path): arrays[key] for key, path in paths.items() if path}
    return values


def _paired(network_nodes: list[Node], module_nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Pair the network's layers with the module's: by name if all names agree, and otherwise in running order."""
    if len(network_nodes) != len(module_nodes):
        raise ValueError(
            f"into must have the network's {len(network_nodes)} layers with weights, but has {len(module_nodes)}"
        )
    by_name = {node.name: node for node in module_nodes}
    if by_name.keys() == {node.name for node in network_nodes}:
        module_nodes = [by_name[node.name] for node in network_nodes]
    for network_node, module_node in zip(network_nodes, module_nodes, strict=True):
        if network_node.parameter_shapes != module_node.parameter_shapes:
            wanted = _describe_shapes(network_node)
            found = _describe_shapes(module_node)
            raise ValueError(
                f"layer {network_node.name!r} has {wanted}, but {module_node.name!r} of into has {found}. "
                "After compact() the shapes have changed: pass the network from before, or leave into out"
            )
    return list(zip(network_nodes, module_nodes, strict=True))


def _describe_shapes(node: Node) -> str:
    return ", ".join(f"{key.name} {shape}" for key, shape in node.parameter_shapes.items() if key != Buffer.MASK)


def _fold_into_statistics(name: str, op: nn.BatchNorm, arrays: Arrays, present_keys: Collection[str]) -> Arrays:
    """Fold a scale or a shift for which the module has no parameter into its running statistics."""
    scale = arrays["weight"].astype(np.float64)
    mean = arrays["running_mean"]
    if "weight" not in present_keys and (scale < 0).any():
        raise ValueError(
            f"layer {name!r} has learnt a negative scale, which a batch norm with affine=False cannot hold; "
            "give the module's affine=True"
        )
    deviation = np.sqrt(arrays["running_var"] + op.eps) / np.where(scale == 0, 1, scale)
    changed = {"running_var": deviation**2 - op.eps} if "weight" not in present_keys and (scale != 1).any() else {}
    changed |= {"running_mean": mean - arrays["bias"] * deviation} if "bias" not in present_keys else {}
    return arrays | {key: array.astype(np.float32) for key, array in changed.items()}


@torch.no_grad()
def _assign(module: torch.nn.Module, values: dict[str, Floats]) -> None:
    for path, array in values.items():
        parent, _, name = path.rpartition(".")
        owner = module.get_submodule(parent)
        if isinstance(present := getattr(owner, name, None), torch.Tensor):
            _assign_one(owner, name, torch.from_numpy(array).reshape(present.shape).to(present))


def _assign_one(owner: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    """Set one tensor, through any pruning hook, weight norm or parametrization that computes it."""
    for hook in pre_hooks_of(owner):
        if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:  # noqa: SLF001
            getattr(owner, f"{name}_orig").copy_(value)
            getattr(owner, f"{name}_mask").copy_(value != 0)
        elif isinstance(hook, WeightNorm) and hook.name == name:
            _assign_normed(getattr(owner, f"{name}_g"), getattr(owner, f"{name}_v"), value, hook.dim)
        else:
            continue
        hook(owner, ())
        return
    if not parametrize.is_parametrized(owner, name):
        getattr(owner, name).copy_(value)
        return
    parametrizations = owner.get_submodule(f"parametrizations.{name}")
    if is_weight_norm(parametrizations):
        axis = next(parametrizations.children()).dim
        _assign_normed(
            parametrizations.get_parameter("original0"), parametrizations.get_parameter("original1"), value, axis
        )
    else:
        setattr(owner, name, value)


def _assign_normed(length: torch.Tensor, direction: torch.Tensor, value: torch.Tensor, axis: Any) -> None:
    """Set a weight norm's two tensors. An all-zero filter still needs a direction, or the norm would divide by 0."""
    length.copy_(torch.norm_except_dim(value, 2, axis))
    direction.copy_(torch.where(length == 0, 1, value))
