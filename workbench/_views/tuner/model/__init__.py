"""All that a Tuner knows and shows, without any widget."""
