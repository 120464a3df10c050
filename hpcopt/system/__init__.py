"""The process and its node: limits, signals, locks and the terminal."""
