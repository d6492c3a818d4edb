"""The C back end: the calls that a model comes to, their memory and cost, and the two files."""
