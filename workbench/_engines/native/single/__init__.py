"""Predictions for a few samples, one after another. A tile would cost as much as 64 of them."""
