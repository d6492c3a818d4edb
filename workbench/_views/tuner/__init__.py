"""The Tuner. `TunerState` holds its settings, runs and jobs, and knows no widgets; `Panel` draws it."""
