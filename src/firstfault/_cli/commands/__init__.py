"""Holds one module per command, named after it and imported only when it is used.

The first line of a module's docstring is its summary, and the rest, its examples, ends its `--help`. It defines
`add_arguments(parser: ArgumentParser) -> None` and `run(arguments: Namespace) -> int`, which returns the exit status or
raises `UsageError`. A module whose name starts with an underscore is not a command.
"""
