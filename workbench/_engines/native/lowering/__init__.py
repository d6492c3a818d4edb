"""The native back end: the kernel calls that each op adds to a plan. Importing it registers the rules."""

from workbench._engines.native.lowering import activations, conv_pool, linear, moves, norm, pool

__all__ = ["activations", "conv_pool", "linear", "moves", "norm", "pool"]
