"""The launcher puts this folder first on PYTHONPATH, so any Python of any age may import what is in it."""
