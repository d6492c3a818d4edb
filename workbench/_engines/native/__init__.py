"""The engine on Numba kernels: lowers a graph and its stores to a plan of kernel calls, and runs it.

The docstring of `workbench._kernels` defines its words: tile, lane, site, tap, panel, task, shard and entry.
"""

from workbench._engines.native import lowering  # noqa: F401 (it fills the table of rules)
