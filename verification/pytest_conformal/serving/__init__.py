"""Intervals and error draws from a certified record. Nothing here imports MAPIE or pytest."""
