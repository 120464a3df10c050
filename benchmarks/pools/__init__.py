"""Measures pools of jobs; see docs/pools.md."""
