#!/usr/bin/env bash
# Builds the wheel unless it is up to date, and installs it in a virtual environment.
# Usage: scripts/install.sh FOLDER EXTRA [MORE REQUIREMENTS...]     PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1 extra=$2
shift 2

[ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/python" -m pip --quiet --disable-pip-version-check)

# A wheel that was built with a switch must not pass for the usual one.
dist=dist${JAXOPS_CUDA:+/cuda-$JAXOPS_CUDA}${JAXOPS_ARCH:+/sm_$JAXOPS_ARCH}
shopt -s nullglob
wheels=("$dist"/jaxops-*.whl)
sources=(cuda jaxops specs CMakeLists.txt pyproject.toml -name __pycache__ -prune -o -type f)
if [ ${#wheels[@]} != 1 ] || [ -n "$(find "${sources[@]}" -newer "${wheels[0]}" -print)" ]; then
  echo "Building the wheel. With the kernels, that takes a few minutes." >&2
  rm -f "$dist"/jaxops-*.whl
  "${pip[@]}" wheel --no-deps --wheel-dir "$dist" .
  wheels=("$dist"/jaxops-*.whl)
fi

requirements=("${wheels[0]}[$extra]" "$@")
if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
  # CUDA 13 needs driver 580. With an older one, the portable path can still use the GPU.
  requirements+=("jax[cuda$((${driver%%.*} < 580 ? 12 : 13))]")
fi
"${pip[@]}" install "${requirements[@]}"
# pip keeps an installed wheel of the same version, even if it was rebuilt.
"${pip[@]}" install --force-reinstall --no-deps "${wheels[0]}"
