"""The saved forms of values and networks, and the container that every file has."""
