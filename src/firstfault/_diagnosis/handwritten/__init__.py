"""Reads the program's source to tell what a line is for. It knows no framework, and a healthy run rarely loads it."""
