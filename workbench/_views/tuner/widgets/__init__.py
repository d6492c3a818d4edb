"""The Tuner's live widgets."""
