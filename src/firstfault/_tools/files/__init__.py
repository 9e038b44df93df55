"""Reads the files that `firstfault scan` checks. Each format has a module with `check(job)`, listed in formats.py."""
