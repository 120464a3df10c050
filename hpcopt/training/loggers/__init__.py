"""--report-to. Each logger is a process of its own that follows metrics.jsonl, so training never waits for it."""
