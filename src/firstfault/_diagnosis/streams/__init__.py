"""Reads a stream of records again after a fault, to find a record, its file and its row in the user's table."""
