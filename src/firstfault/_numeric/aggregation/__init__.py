"""Checks the updates of a federated round and combines the valid ones."""
