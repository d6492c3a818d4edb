"""Makes a network from a PyTorch module."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch

from workbench import nn
from workbench._graph.graph import Graph
from workbench._graph.parameters import initial_params
from workbench._graph.sizes import Shape, checked_shape
from workbench._graph.store import Buffer, Params
from workbench._interop.channels_first import channels_first, from_channels_first
from workbench._interop.feature_order import FeatureOrders
from workbench._interop.torch.assembly import Assembly
from workbench._interop.torch.flow import Chain, Step, walk
from workbench._interop.torch.reader import read_chain, refusal
from workbench._interop.torch.trace import Wrapper, private_copy, trace
from workbench._memory import check_fits
from workbench._ops.containers import lay_out
from workbench._training.network import Network


def import_module(module: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not a state dict or a path; got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("module must be an ordinary torch.nn.Module; TorchScript modules cannot be traced")
    shape = checked_shape("input_shape", input_shape)
    check_fits(12 * math.prod(shape), f"three samples of input_shape {shape}")
    root = private_copy(module)
    # Training mode shows the dropouts; a second look, at another batch size too, shows that the rest holds in general.
    chain = _chain(root, shape, batch_size=2, training=True)
    if not chain:
        raise ValueError("cannot import the module: forward returns its input unchanged")
    assembly = Assembly(root)
    graph = lay_out(nn.Sequential(assembly.layers(chain)), shape)
    _check_same(root, chain, _chain(root, shape, batch_size=3, training=False))
    params = _filled_params(root, graph, assembly.steps)
    for message in _cautions(graph, params, assembly.steps):
        warnings.warn(message, UserWarning, stacklevel=3)
    return Network(graph, params)


def _chain(root: Wrapper, input_shape: Shape, *, batch_size: int, training: bool) -> Chain:
    batch_shape = (batch_size, *channels_first(input_shape))
    return read_chain(root, trace(root, batch_shape, training=training), batch_shape)


def _check_same(root: Wrapper, training: Chain, inference: Chain) -> None:
    first, second = (
        [step for step in walk(chain) if not isinstance(step.layer, nn.Dropout)] for chain in (training, inference)
    )
    for one, other in zip_longest(first, second):
        if not (one and other and (one.layer, one.origin.meta["place"]) == (other.layer, other.origin.meta["place"])):
            raise refusal((one or other).origin, root, "here forward depends on self.training or on the batch size")


def _filled_params(root: Wrapper, graph: Graph, steps: dict[str, Step]) -> Params:
    orders = FeatureOrders(graph, {name for name, step in steps.items() if step.channels_last})
    if orders.conflicts:
        raise refusal(
            steps[min(orders.conflicts)].origin,
            root,
            "its features reach the output, or a sum with features in another order, with no Linear between to absorb "
            "the change from PyTorch's channel-by-channel order to the channels-last order used here. Import the "
            "module without this flatten, or move the channels last first: x.movedim(1, -1).flatten(1)",
        )
    params = initial_params(graph, seed=0)
    for node in graph.nodes:
        store = params[node.name]
        arrays = {key: tensor.detach().numpy() for key, tensor in steps[node.name].tensors.items()}
        for buffer, array in from_channels_first(node, arrays, orders).items():
            store[buffer][...] = array + 0.0  # A mask leaves -0.0 in place of a negative weight.
        if Buffer.MASK in store:
            store[Buffer.MASK][...] = store[Buffer.WEIGHTS] != 0
    return params


def _cautions(graph: Graph, params: Params, steps: dict[str, Step]) -> Iterator[str]:
    for name, step in steps.items():
        yield from (f"layer {name!r} {caution}" for caution in step.cautions)
    for node in graph.weighted:
        if not params[node.name][Buffer.MASK].any():
            yield f"every weight of layer {node.name!r} is 0, so all are masked and will stay 0 in training"
