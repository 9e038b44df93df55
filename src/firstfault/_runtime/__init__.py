"""Runs inside the watched process: its session, and the means by which a framework is integrated."""
