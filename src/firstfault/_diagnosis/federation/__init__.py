"""Checks the rounds of a federation on its server, whatever framework runs them."""
