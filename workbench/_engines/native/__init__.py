"""The engine on Numba kernels: turns a graph and its stores into a plan of kernel calls, and runs it."""

from workbench._engines.native.lowering import elementwise, linear, norm, pool

__all__ = ["elementwise", "linear", "norm", "pool"]
