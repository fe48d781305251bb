"""Trains Gemma's examples on this package and on Kauldron, and compares the results."""
