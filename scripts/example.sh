#!/usr/bin/env bash
# Sets everything up in .venv, and runs the jaxops command: with these arguments, or on one text.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/install.sh" .venv cli
model=distilbert/distilbert-base-uncased-finetuned-sst-2-english
[ $# != 0 ] || set -- classify "$model" --text "What a fine film."
exec "$root/.venv/bin/jaxops" "$@"
