"""Turns what the hooks see of Flower into rounds and ledger events. Loaded only when there is one to check."""
