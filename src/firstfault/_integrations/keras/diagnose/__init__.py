"""Diagnoses a bad step. It is imported at the first fault, so that a healthy run does not wait for it."""
