"""The engine on Numba kernels: turns a graph and its stores into a plan of kernel calls, and runs it."""

from workbench._engines.native import lowering  # noqa: F401 (it fills the table of rules)
