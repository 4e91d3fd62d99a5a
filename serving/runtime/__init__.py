"""Running one generation of a model: its steps, on their devices."""
