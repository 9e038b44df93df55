"""Holds one module per format, named after it. Each defines `render(report, colour=False) -> str`."""
