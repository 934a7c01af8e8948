#!/usr/bin/env bash
# Sets everything up in .venv-test, and runs the tests. Arguments go to pytest, with paths under tests/.
# VENV names another folder, JAX adds requirements such as jax==0.10.2, and ORACLES="" leaves out
# the comparisons with transformers and its kin.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh
venv=${VENV:-.venv-test}
read -ra arguments <<<"test ${ORACLES-torch==2.13.0 transformers sentence-transformers peft} ${JAX:-}"
if [ "$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then
  # With no GPU, jax's CUDA plugin still compiles for H100s, but must not be the back end.
  # It can be released after its jax, so the two are picked together.
  arguments+=("jax[cuda13-local]")
  export JAX_PLATFORMS=cpu
fi
scripts/install.sh "$venv" "${arguments[@]}"

pytest=$(realpath "$venv")/bin/pytest
# In the root, jaxops/ would shadow the installed wheel, which is the one with the kernels.
cd tests
if [ $# = 0 ] && [ "${JAX_PLATFORMS:-}" != cpu ]; then
  # Side by side, the large tests would exhaust a GPU's memory.
  "$pytest" --quiet -m large
  set -- -m "not large"
fi
# The workers fill the cores already, and the oracles' BLAS threads would spin on them.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
exec "$pytest" --quiet --numprocesses auto --maxprocesses 8 "$@"
