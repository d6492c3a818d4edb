"""Descriptions of layers, and the stores that hold their numbers."""
