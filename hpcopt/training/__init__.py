"""A training run: set-up, the loop, metrics and resuming."""
