"""Holds what every other layer needs: errors, settings, the terminal, Linux, findings and their wording."""
