"""The parts of `apart` that keep a replay from affecting the program. docs/isolation.md describes what they promise."""
