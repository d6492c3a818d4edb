"""The native engine's rule for each op: the calls that it adds to a plan. Importing a module registers its rules."""
