"""Experiments, runs, the training loop and its reports."""
