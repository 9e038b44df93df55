"""Holds the guards for federated frameworks, one module for each. See docs/guards.md."""
