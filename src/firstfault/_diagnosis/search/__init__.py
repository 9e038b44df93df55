"""Searches a replayed step for the origin of a bad value and for the sample behind it."""
