"""Holds no collective: an engine that finds one here stops using its own."""
