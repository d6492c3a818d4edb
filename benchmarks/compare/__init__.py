"""Compares this checkout with another commit, on one machine."""
