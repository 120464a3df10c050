"""Uses a model without training it: held-out loss, and text."""
