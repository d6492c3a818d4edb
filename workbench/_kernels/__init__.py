"""Compiled kernels and the runner that walks them. Nothing here checks bounds: callers do."""
