"""The compiled part of firstfault: the engine and the tape."""
