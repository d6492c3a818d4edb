"""Runs a traced graph on zeros, to learn its shapes."""

import warnings
from typing import Any

import torch
from torch import fx

_SHAPE_QUERIES = ("size", "dim", "numel", "shape", "ndim", "dtype", "device")


def is_shape_query(node: fx.Node) -> bool:
    return node.op != "call_module" and (node.args[1] if node.target is getattr else node.target) in _SHAPE_QUERIES


def depends_on_data(node: fx.Node) -> bool:
    """Whether the node's value can change with the input's values, and not only with its shape."""
    waiting, seen = [node], set()
    while waiting:
        if (node := waiting.pop()).op == "placeholder":
            return True
        if node not in seen and not is_shape_query(node):
            seen.add(node)
            waiting += node.all_input_nodes
    return False


class DryRun(fx.Interpreter):
    """Changes no state: neither running statistics nor the user's random generator."""

    def __init__(self, root: torch.nn.Module, graph: fx.Graph, batch_shape: tuple[int, ...]) -> None:
        super().__init__(root.eval(), graph=graph)
        self.extra_traceback = False
        self.batch_shape = batch_shape

    def on_zeros(self) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return self.run(torch.zeros(self.batch_shape, dtype=torch.float32, device="cpu"))

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.nn.functional.batch_norm and args[1] is not None:
            kwargs = {**kwargs, "training": False}
        return super().call_function(target, args, kwargs)

    def failure(self, error: Exception) -> str:
        return (
            f"it fails when the module is given (batch, {', '.join(map(str, self.batch_shape[1:]))}): {error}\n"
            "input_shape must be channels-last and leave out the batch: (28, 28, 1) for (N, 1, 28, 28)."
        )
