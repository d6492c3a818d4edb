"""Data sets, their readers and the bundled sets."""
