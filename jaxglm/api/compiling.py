"""How the programs for concrete data are compiled."""

from functools import partial

import jax

# On JAX 0.10, the newest for Python 3.11, XLA's older CPU code generator both compiles and runs
# these programs faster. Later versions no longer have the choice.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

host_jit = partial(jax.jit, compiler_options=_OPTIONS)
"""`jax.jit`, for a function that is only ever called outside any trace."""
