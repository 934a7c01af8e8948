#!/usr/bin/env bash
# Sets everything up in .venv, and runs a pretrained DeBERTa layer.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/install.sh" .venv models
exec "$root/.venv/bin/python" "$root/examples/deberta_layer.py" "$@"
