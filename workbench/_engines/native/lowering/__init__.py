"""The native back end: the kernel calls that each op adds to a plan. Importing it registers the rules."""

from workbench._engines.native.lowering import activations, linear, moves, norm, pool, pooled

__all__ = ["activations", "linear", "moves", "norm", "pool", "pooled"]
