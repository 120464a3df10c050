"""Faults at random moments of a run, each followed by the same command again."""
