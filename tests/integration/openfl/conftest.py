"""This suite runs in the framework's own environment, and only where nothing but loopback can be reached."""

from federating import only_loopback  # noqa: F401
