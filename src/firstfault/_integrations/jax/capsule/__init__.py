"""JAX's part of a capsule: one call of a jitted function, which a replay traces anew."""
