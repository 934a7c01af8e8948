#!/usr/bin/env bash
# Builds the wheel into dist/. A kernel is compiled again only if its sources, its flags or the
# compiler have changed: since the last build in this checkout or, with ccache, in any.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh

# pip would put the compiler in a new folder each time, and no earlier result would match.
export PATH=$tools/bin:$PATH
uv_pip "$tools" install scikit-build-core
requirements=$(python -c "from scikit_build_core.build import get_requires_for_build_wheel as needs
print(*needs(), 'scikit-build-core', sep='\n')")
uv_pip "$tools" install --requirements - <<<"$requirements"

if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR=$JAXOPS_CACHE/ccache CCACHE_BASEDIR=$PWD CCACHE_COMPILERCHECK=content
  # Go by the files themselves. nvcc's preprocessed output shows only one architecture's branches.
  export CCACHE_DEPEND=1
fi

echo "Building the wheel. With kernels to compile, that takes a few minutes." >&2
rm -f dist/jaxops-*.whl
python -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps \
  --config-settings build-dir=build/wheel --wheel-dir dist .
