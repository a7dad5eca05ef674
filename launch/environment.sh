# shellcheck shell=bash
# Sourced by launch/quickstart.sh, tests/run.sh and .ci/run. Sets ROOT and VENV, and defines `install_once`.
#   PYTHON       the interpreter that makes the environment, 3.11 or later (default: python3)
#   VENV         where the environment lives (default: .venv in the repository)
#   CONSTRAINTS  the versions to install (default: constraints.txt; /dev/null for the newest)

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}
CONSTRAINTS=${CONSTRAINTS:-$ROOT/constraints.txt}

# install_once NAME PIP_ARGUMENTS...: make the environment if need be, and install unless that has been done before.
install_once() {
    local stamp=$VENV/.installed-$1 wanted
    shift
    wanted=$({ echo "$@"; cat "$ROOT/pyproject.toml" "$CONSTRAINTS"; } | cksum)
    if [[ ! -x $VENV/bin/pip ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "error: Python 3.11 or later is needed; name one, as in PYTHON=python3.11 $0" >&2
            return 1
        }
        "${PYTHON:-python3}" -m venv "$VENV"
    fi
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "installing into $VENV; the first time takes a few minutes" >&2
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$CONSTRAINTS" "$@"
        echo "$wanted" >"$stamp"
    fi
}
