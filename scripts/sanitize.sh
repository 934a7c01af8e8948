#!/usr/bin/env bash
# On a GPU, runs the tests that reach every kernel's edges under compute-sanitizer.
# Run scripts/test.sh first, which sets up .venv-test.
set -euo pipefail
cd "$(dirname "$0")/../tests"
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --kernel-name kns=jaxops --error-exitcode 1 \
    ../.venv-test/bin/pytest --quiet -m sanitize -k cuda
done
