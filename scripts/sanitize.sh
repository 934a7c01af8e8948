#!/usr/bin/env bash
# On a GPU, runs the tests that reach every kernel's edges under memcheck, racecheck and initcheck.
# Run scripts/test.sh first, which sets up .venv-test, or name another interpreter in PYTHON.
# Arguments go to pytest, with paths under tests/. TOOLS="memcheck" runs fewer tools.
set -euo pipefail
cd "$(dirname "$0")/../tests"
# Inside XLA's pool, a stray access would land in memory that is allocated and written.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# The oracles' products need no tuning, which the tools would make very slow.
export XLA_FLAGS="--xla_gpu_autotune_level=0 ${XLA_FLAGS:-}"

sanitize() {
  local tool=$1 options=(--kernel-name kns=jaxops) tests=cuda
  if [ "$tool" = initcheck ]; then
    # It must see XLA's kernels too, or it takes what they wrote for unwritten. It cannot see TMA's
    # stores at all, so kernels that use them run only where nothing but the host reads the results.
    options=(--check-api-memory-access no)
    tests="cuda and (hard_conditions or not (wgmma or dense_gelu or feed_forward))"
  fi
  # With its default of following child processes, the tool itself crashed on a busy machine.
  compute-sanitizer --tool "$tool" "${options[@]}" --target-processes application-only \
    --error-exitcode 1 "${PYTHON:-../.venv-test/bin/python}" \
    -m pytest --quiet -m sanitize -k "$tests" "${@:2}" 2>&1 | sed --unbuffered "s/^/$tool: /"
}

runs=()
for tool in ${TOOLS:-memcheck racecheck initcheck}; do
  sanitize "$tool" "$@" &
  runs+=($!)
done
status=0
for run in "${runs[@]}"; do wait "$run" || status=1; done
exit $status
