"""Scans, clips and aggregates arrays of any framework."""
