"""The work that the Tuner's controls and buttons start."""
