"""Watches the environments of reinforcement learning libraries."""
