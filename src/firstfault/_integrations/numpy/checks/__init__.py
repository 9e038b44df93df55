"""Finds the model of a program that has no framework, and checks whether it keeps a bad value."""
