"""The saved forms of values and networks, the container that every file has, and the upgrades of older files."""
