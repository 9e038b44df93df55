"""Checks a Keras model after its steps and when its weights are loaded."""
