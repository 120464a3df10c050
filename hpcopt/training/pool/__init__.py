"""A job's ranks at work in a pool. The protocol that they follow is in `hpcopt.pool`."""
