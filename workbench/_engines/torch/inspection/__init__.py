"""Examines a user's module before it trains: its tensors, its code and settings, and what a dry run shows."""
