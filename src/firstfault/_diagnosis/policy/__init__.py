"""Decides what happens to a run at a fault: it stops, skips the step, or goes on. The same for every framework."""
