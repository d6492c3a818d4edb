"""Pooling of plain arrays."""
