"""TRANSITIONAL."""

from workbench._training.backends.graph import GraphBackend
from workbench._training.setup import Setup


class _Check(type):
    def __instancecheck__(cls, setup: object) -> bool:
        return isinstance(setup, Setup) and isinstance(setup.backend, GraphBackend)


class GraphSetup(Setup, metaclass=_Check):
    pass
