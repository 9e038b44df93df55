"""Keeps the samples that a sweep has listed out of training."""
