"""The processes that train replicas of one module under DistributedDataParallel."""

import gc
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

_T = TypeVar("_T")


def _subclasses(kind: type[object]) -> list[type[object]]:
    return [kind, *(descendant for child in kind.__subclasses__() for descendant in _subclasses(child))]


class Ranks:
    """Collective operations over the processes that train a module.

    Until `join` has found others, this process is the only rank. After that, all must make the same calls.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._group: Any = None

    @property
    def is_distributed(self) -> bool:
        return self._group is not None and distributed.is_initialized()

    def join(self) -> bool:
        """Look for the module's wrapper, and say whether it was found only now.

        A module has no link to its wrapper, which may be made later and by a trainer. That there are other processes
        is not enough, as they may train other models.
        """
        if self._group is not None or not distributed.is_available() or not distributed.is_initialized():
            return False
        parameter_ids = {id(parameter) for parameter in self._module.parameters()}
        instances = gc.get_referrers(*_subclasses(DistributedDataParallel))
        for wrapper in (instance for instance in instances if issubclass(type(instance), DistributedDataParallel)):
            if hasattr(wrapper, "reducer") and any(
                id(parameter) in parameter_ids for parameter in wrapper.parameters()
            ):
                self._group = wrapper.process_group
                return True
        return False

    def _on_own_device(self) -> AbstractContextManager[Any]:
        """Make this rank's GPU the current one, since NCCL sends objects by way of that."""
        device = next(self._module.parameters()).device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def broadcast(self, value: _T) -> _T:
        """The first rank's value."""
        values = [value]
        if self.is_distributed:
            with self._on_own_device():
                distributed.broadcast_object_list(values, distributed.get_global_rank(self._group, 0), self._group)
        return values[0]

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's value."""
        if not self.is_distributed:
            return [value]
        values = [value] * distributed.get_world_size(self._group)
        with self._on_own_device():
            distributed.all_gather_object(values, value, self._group)
        return values

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            values = tensor.detach().contiguous()
            distributed.broadcast(values, distributed.get_global_rank(self._group, 0), self._group)
            tensor.detach().copy_(values)
