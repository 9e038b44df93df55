"""Runs a step's jaxpr again, one operation at a time, to find where its bad value was born."""
