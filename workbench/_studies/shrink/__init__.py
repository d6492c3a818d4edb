"""From an experiment and a budget to the best model that fits."""
