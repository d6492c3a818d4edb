"""Many runs at once: sweeps, the frontier and search."""
