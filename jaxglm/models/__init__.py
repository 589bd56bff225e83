"""From arrays to estimates, in pure JAX: nothing here branches on a value on the host."""
