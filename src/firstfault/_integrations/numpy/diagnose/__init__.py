"""Explains the NumPy warning behind a bad value."""
