"""Holds one package for each framework, which is loaded when the program imports that framework."""
