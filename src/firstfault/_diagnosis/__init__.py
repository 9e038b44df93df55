"""Finds the cause of a fault and decides what happens to the run, in the same way for every framework."""
