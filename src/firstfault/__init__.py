"""Names the first fault of a training run, with its cause and fix."""

__version__ = "0.1.0"
