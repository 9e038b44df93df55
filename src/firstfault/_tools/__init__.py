"""Holds the commands that work without a watched run: scan, sweep and doctor."""
