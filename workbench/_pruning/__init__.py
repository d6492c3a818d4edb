"""When to cut, how much from each layer, in which groups and by which score."""
