# Sourced in the root. Sets up the tools that the other scripts share, outside the checkout.
# All that is kept in JAXOPS_CACHE only saves time, and may be deleted.
export JAXOPS_CACHE=${JAXOPS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/jaxops}
tools=$JAXOPS_CACHE/tools
if ! "$tools/bin/uv" --version >/dev/null 2>&1; then
  "${PYTHON:-python3}" -m venv --clear "$tools"
  "$tools/bin/python" -m pip install --quiet --disable-pip-version-check uv
fi

# Usage: uv_pip ENVIRONMENT COMMAND [ARGUMENTS...]
uv_pip() { "$tools/bin/uv" pip "$2" --quiet --python "$1/bin/python" "${@:3}"; }
