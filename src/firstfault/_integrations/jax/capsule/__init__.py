"""Stores one call of a jitted function, which a replay traces anew."""
