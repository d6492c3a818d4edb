"""The Tuner. `model` holds its state and knows no widgets, `jobs` changes that state, and `widgets` draws it."""
