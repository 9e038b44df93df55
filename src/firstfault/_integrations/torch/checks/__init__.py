"""The checks of a running program, and the decision that what they saw is a fault."""
