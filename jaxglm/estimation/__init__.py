"""From a model to its optimum and a status, in pure JAX."""
