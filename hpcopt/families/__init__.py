"""Model families: from a config.json to a `ModelSpec`."""
