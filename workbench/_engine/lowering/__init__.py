"""The calls that each kind of layer adds to a plan. Importing a module here registers its layers."""

from workbench._engine.lowering import elementwise, linear, norm, pool

__all__ = ["elementwise", "linear", "norm", "pool"]
