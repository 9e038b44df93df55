"""Finds the program's own arrays, tables and lists that a batch was cut from. It is imported only at a fault."""
