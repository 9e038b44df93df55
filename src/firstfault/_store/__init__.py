"""Reads and writes the run folder. docs/formats.md gives its layout."""
