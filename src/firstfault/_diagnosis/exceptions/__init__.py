"""Explains exceptions that depend on the batch, for every framework."""
