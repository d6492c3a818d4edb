"""A small compiler from a model in integers to C, and the footprint of that C."""
