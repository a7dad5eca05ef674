#!/usr/bin/env bash
# Make .venv, install, and run the tests. Arguments go to pytest, as in: tests/run.sh -k resume, or -m slow.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/../launch/environment.sh"

install_once tests --editable "${ROOT}[test]"
# What we compare with, kept apart and without its pins on old libraries.
install_once peers --no-deps --upgrade --target "$VENV/peers" \
    open-flamingo einops einops-exts peft accelerate psutil sacrebleu portalocker tabulate colorama lxml pyter3

cd "$ROOT"
exec "$VENV/bin/python" -m pytest --numprocesses 2 --dist worksteal "$@"
