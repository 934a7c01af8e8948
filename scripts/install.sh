#!/usr/bin/env bash
# Builds the wheel, and installs it in a virtual environment with the newest of what it needs.
# Usage: scripts/install.sh FOLDER EXTRA [MORE REQUIREMENTS...]     PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh
venv=$1 extra=$2
shift 2

scripts/build.sh
wheel=$(echo dist/jaxops-*.whl)
requirements=("$wheel[$extra]" "$@")
if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
  # CUDA 13 needs driver 580. With an older one, the portable path can still use the GPU.
  requirements+=("jax[cuda$((${driver%%.*} < 580 ? 12 : 13))]")
fi
"$venv/bin/python" -c "" 2>/dev/null || "${PYTHON:-python3}" -m venv --clear "$venv"
uv_pip "$venv" install --upgrade --reinstall-package jaxops "${requirements[@]}"
