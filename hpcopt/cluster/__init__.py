"""Checks of a cluster, and batch scripts for its scheduler."""
