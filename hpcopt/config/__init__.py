"""Options, their values and their units, as pure data."""
