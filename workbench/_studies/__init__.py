"""Many runs at once: sweeps, the frontier, the searches, and comparisons of their results."""
