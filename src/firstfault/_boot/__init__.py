"""Starts firstfault in each Python of a run. This folder is first on PYTHONPATH, so any Python 3 may import it."""
