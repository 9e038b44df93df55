"""Implements `run --trap`: `live` notes where native code makes NaNs, and `blame` tests whether one caused a fault."""
