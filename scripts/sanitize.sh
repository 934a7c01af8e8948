#!/usr/bin/env bash
# On a GPU, runs the tests that reach every kernel's edges under memcheck, racecheck and initcheck.
# Run scripts/test.sh first, which sets up .venv-test, or name another interpreter in PYTHON.
# Arguments go to pytest, with paths under tests/. TOOLS="memcheck" runs fewer tools, and SHARDS
# sets how many processes each tool's tests are spread over.
set -euo pipefail
cd "$(dirname "$0")/../tests"
# Inside XLA's pool, a stray access would land in memory that is allocated and written.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# The oracles' matmuls need no tuning, which the tools would make very slow.
export XLA_FLAGS="--xla_gpu_autotune_level=0 ${XLA_FLAGS:-}"
read -ra tools <<<"${TOOLS:-memcheck racecheck initcheck}"
cores=$(nproc)
shards=${SHARDS:-$(((cores < 16 ? cores - 1 : 14) / ${#tools[@]} + 1))}
# The processes fill the cores already, and the oracles' BLAS threads would spin on them.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

sanitize() {
  local tool=$1 shard=$2 options=(--kernel-name kns=jaxops) tests=cuda
  if [ "$tool" = initcheck ]; then
    # It must see XLA's kernels too, or it takes what they wrote for unwritten. It cannot see TMA's
    # stores at all, so kernels that use them run only where nothing but the host reads the results.
    # The mailbox's test is left out for the reads that it reports in cuBLAS's kernel for the head.
    options=(--check-api-memory-access no)
    tests="cuda and (hard_conditions or not (wgmma or dense or feed_forward or epilogues or mailbox))"
  fi
  # With its default of following child processes, the tool itself crashed on a busy machine. So
  # the tests are shared out here, and not by xdist. There the imports outlast its timeout, too.
  compute-sanitizer --tool "$tool" "${options[@]}" --target-processes application-only \
    --launch-timeout 0 --error-exitcode 1 "${PYTHON:-../.venv-test/bin/python}" \
    -m pytest --quiet -m sanitize -k "$tests" --shard "$shard" "$shards" "${@:3}" 2>&1 |
    sed --unbuffered "s/^/$tool $shard: /"
}

runs=()
for tool in "${tools[@]}"; do
  for shard in $(seq 0 $((shards - 1))); do
    sanitize "$tool" "$shard" "$@" &
    runs+=($!)
  done
done
status=0
for run in "${runs[@]}"; do wait "$run" || status=1; done
exit $status
