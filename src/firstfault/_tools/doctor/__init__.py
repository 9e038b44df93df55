"""Tests whether an installation computes correctly. Only its child processes import NumPy or a framework."""
