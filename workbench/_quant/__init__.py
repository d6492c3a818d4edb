"""From a float graph to a model in integers."""
