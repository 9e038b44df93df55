"""Implements `firstfault sweep`, which finds a dataset's bad samples."""
