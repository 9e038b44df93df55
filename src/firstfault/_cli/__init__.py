"""Implements the command line and the notebook extension."""
