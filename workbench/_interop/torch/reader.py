"""Runs a traced module on zeros, one operation at a time, and reads each as it goes."""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from workbench._graph.shapes import Shape
from workbench._interop.torch import flow as flows
from workbench._interop.torch.catalog import Operation, describe, recognise
from workbench._interop.torch.flow import Chain, Flow
from workbench._interop.torch.layers import Unsupported
from workbench._interop.torch.trace import DryRun, is_shape_query

# These may return the memory they were given.
_VIEWS = ("identity", "reshape", "permute", "dropout")

_LOGITS = "return the logits instead: training here applies the softmax itself"
_SCALING = "only the sum of two branches is supported; scale or shift the data before it enters the model"
_HINTS = {
    **dict.fromkeys(("softmax", "logsoftmax"), _LOGITS),
    **dict.fromkeys(("sub", "mul", "div", "truediv"), _SCALING),
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), "it drops whole channels; only Dropout is supported"),
}


def refusal(node: fx.Node, root: torch.nn.Module, reason: str) -> ValueError:
    return ValueError(f"cannot import {describe(node, root)} {node.meta['place']}: {reason}")


def read_chain(root: torch.nn.Module, graph: fx.Graph, batch_shape: Shape) -> Chain:
    """The layers that lead from the input, a channels-first batch, to the output."""
    reader = _Reader(root, graph, batch_shape)
    reader.on_zeros()
    return reader.chain


class _Reader(DryRun):
    def __init__(self, root: torch.nn.Module, graph: fx.Graph, batch_shape: Shape) -> None:
        super().__init__(root, graph, batch_shape)
        self.chain: Chain = ()
        # What each data tensor holds now; None once an in-place operation has changed it through a view.
        self._flows: dict[fx.Node, Flow | None] = {}
        self._memory: dict[fx.Node, fx.Node] = {}

    def run_node(self, n: fx.Node) -> Any:
        try:
            return self._read(n)
        except Unsupported as error:
            raise refusal(error.culprit or n, self.module, error.reason) from None

    def _read(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            self._flows[node], self._memory[node] = Flow((), self.batch_shape[1:]), node
        elif node.op == "output":
            self.chain = self._output(node.args[0])
        elif node.op != "get_attr" and not self._is_bookkeeping(node):
            return self._read_operation(node)
        return self._execute(node)

    def _is_bookkeeping(self, node: fx.Node) -> bool:
        """Whether the node only works out sizes, or applies a user's own mask to a weight."""
        if is_shape_query(node):
            return True
        if node.op == "call_module" or any(source in self._flows for source in node.all_input_nodes):
            return False
        tensors = [self.env[source] for source in node.all_input_nodes if isinstance(self.env[source], torch.Tensor)]
        masks = [t for t in tensors if not isinstance(t, torch.nn.Parameter) and ((t == 0) | (t == 1)).all()]
        return not tensors or (node.target is operator.mul and len(tensors) == 2 and len(masks) == 1)

    def _read_operation(self, node: fx.Node) -> Any:
        operation = self._recognised(node)
        flow, source = self._flow(operation.source), self.env[operation.source]
        if operation.kind == "add":
            if operation.options["alpha"] != 1:
                raise Unsupported(_SCALING)
            after = flows.add(node, flow, self._flow(operation.options["other"]))
            result = self._execute(node)
        else:
            options: Any = fx.node.map_arg(operation.options, self._constant)
            result = self._execute(node)
            if not isinstance(result, torch.Tensor):
                raise Unsupported("it returns more than one tensor")
            after = flows.apply(node, dataclasses.replace(operation, options=options), flow, source, result)
        shared = operation.in_place or operation.kind in _VIEWS
        self._flows[node], self._memory[node] = after, self._memory[operation.source] if shared else node
        if operation.in_place and after is not flow:
            for other, memory in self._memory.items():
                if memory is self._memory[node] and other is not node:
                    self._flows[other] = after if self._flows[other] is flow else None
        return result

    def _recognised(self, node: fx.Node) -> Operation:
        if node.op == "call_module":
            module = self.module.get_submodule(str(node.target))
            if module._forward_hooks or module._forward_pre_hooks:  # noqa: SLF001
                raise Unsupported("it has a forward hook, which may change what it computes; remove the hook")
        operation = recognise(node, self.module)
        if operation is None:
            key = describe(node, self.module).split()[0].removeprefix("Tensor.").replace("_", "").lower()
            raise Unsupported(_HINTS.get(key, "no layer in workbench.nn does this"))
        return operation

    def _flow(self, argument: Any) -> Flow:
        if not isinstance(argument, fx.Node) or argument not in self._flows:
            raise Unsupported("it works on a constant or a parameter, where only the model's activations are supported")
        if (flow := self._flows[argument]) is None:
            raise Unsupported("an in-place operation has changed its input through a view; use the out-of-place form")
        return flow

    def _constant(self, node: fx.Node) -> Any:
        if node in self._flows:
            raise Unsupported("its weights are computed from the input")
        return self.env[node]

    def _output(self, returned: Any) -> Chain:
        if not isinstance(returned, fx.Node) or returned not in self._flows:
            raise ValueError("cannot import the module: forward must return one tensor, computed from its input")
        flow = self._flow(returned)
        flow.require_settled()
        return flow.chain

    def _execute(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise Unsupported(self.failure(error)) from error
