"""Runs a step again, one operation at a time, to find the origin of its bad value."""
