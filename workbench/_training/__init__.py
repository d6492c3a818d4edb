"""The setup of an experiment, and the loop that trains it."""
