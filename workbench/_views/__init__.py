"""Figures and widgets, which are views over plain objects."""
