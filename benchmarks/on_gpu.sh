#!/usr/bin/env bash
# The tests, and then the benchmark in both precisions, on a CUDA GPU. Arguments go to the benchmark.
# It needs: pip install -e ".[cuda,test,benchmark]"
set -euo pipefail
cd "$(dirname "$0")/.."
# Several processes share the card, and its code is tested as it is optimised for users.
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS=${XLA_FLAGS:-}
python -c 'import jax; print(jax.devices("cuda"))'
python -m pytest
for dtype in float32 float64; do
    python benchmarks/run.py --device gpu --dtype $dtype "$@"
done
