"""Speed and accuracy, measured beside their targets. Run `python -m benchmarks --help` in a checkout."""
