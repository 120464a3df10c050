"""The experiments with strategies in docs/performance.md."""
