"""Experiments and runs as users hold them, and their files and folders."""
