"""Runs a step again, one operation at a time, to find where its bad value was born."""
