"""Builds the report from a run folder, and renders, shares and compares it."""
