"""A federated classifier of handwritten digits."""
