"""Turns layers and stores into a plan of kernels, and runs it."""

from workbench._engine import lowering

__all__ = ["lowering"]
