"""The launcher puts this folder first on PYTHONPATH, so any Python 3, however old, may import what is in it."""
