"""Stores a Keras model as it was before the step, with that step's batch."""
