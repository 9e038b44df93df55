"""Keras's part of a capsule: a model as it was before the step, and that step's batch."""
