"""Decides whether a bad value that the tape has seen is a fault, and hands it to the diagnosis and the policy."""
