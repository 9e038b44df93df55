"""Measures PyTorch tensors on the device that holds them."""
