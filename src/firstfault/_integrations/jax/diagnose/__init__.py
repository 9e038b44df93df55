"""Runs a step's jaxpr again, one operation at a time, to find the origin of its bad value."""
