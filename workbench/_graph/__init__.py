"""A model as a list of nodes, the stores that hold its numbers, and the passes that work on any such graph."""
