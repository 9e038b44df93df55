"""Stores a PyTorch step with its tensors and modules, and replays it with edits of their constructors."""
