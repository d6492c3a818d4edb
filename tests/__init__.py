"""A package, so that the benchmarks can import the same models."""
