"""Patches PyTorch, once in a process. Every patch passes calls through while nothing is watching."""
