# shellcheck shell=bash
# Sourced by every script in launch/, by tests/run.sh and by .ci/run.
#   VENV         the environment (default: .venv in the repository). Without one, launchers use the python3 on PATH
#   PYTHON       the interpreter that makes that environment, 3.11 or later (default: python3)
#   CONSTRAINTS  the versions to install (default: constraints.txt; /dev/null for the newest)
#   DRY_RUN=1    print the command instead of running it

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}
CONSTRAINTS=${CONSTRAINTS:-$ROOT/constraints.txt}

fail() {
    echo "error: $*" >&2
    exit 1
}

# choose_recipe NAME: sets SCRIPT, and INTERPRETER to run it with. NAME is flamingo, mae, xvlm, lora or a script's name.
choose_recipe() {
    local name=${1#train_} known
    name=${name%.py}
    case $name in # these stay short when a copy such as train_lora_mine.py begins alike
        mae) name=mae_ipu ;;
        lora) name=lora_gpt2 ;;
    esac
    local scripts=("$ROOT/train_$name"*.py)
    [[ ! -f $ROOT/train_$name.py ]] || scripts=("$ROOT/train_$name.py")
    if [[ ${#scripts[@]} -ne 1 || ! -f ${scripts[0]} ]]; then
        known=$(cd "$ROOT" && for script in train_*.py; do basename "${script#train_}" .py; done | xargs)
        fail "the first argument must be a recipe, not '$1'; choose from: $known"
    fi
    # shellcheck disable=SC2034  # the launchers read these two
    SCRIPT=${scripts[0]} INTERPRETER=$([[ -x $VENV/bin/python ]] && echo "$VENV/bin/python" || echo python3)
}

# start COMMAND...: become that command, so that it gets our signals and its exit status is ours.
start() {
    [[ -n ${DRY_RUN:-} && $DRY_RUN != 0 ]] || exec "$@"
    printf '%q ' ${CUDA_VISIBLE_DEVICES:+env "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} "$@"
    echo
    exit 0
}

# start_ranks TORCHRUN_OPTIONS... -- FLAGS...: torchrun, with time for the ranks to save when it is told to stop.
start_ranks() {
    local options=() flags=() flag
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
    for flag in "${@:2}"; do flags+=("${flag//\$\$/\$\$\$\$}"); done # torchrun turns $$ into $
    start "$INTERPRETER" -m torch.distributed.run "${options[@]}" -- "$SCRIPT" ${flags[@]+"${flags[@]}"}
}

# The GPUs that this job may use, between commas.
visible_gpus() {
    echo "${CUDA_VISIBLE_DEVICES-$({ nvidia-smi --query-gpu=index --format=csv,noheader || true; } 2>/dev/null | paste -sd, -)}"
}

gpu_count() {
    visible_gpus | awk -F, '{ print NF }'
}

# install_once NAME PIP_ARGUMENTS...: make the environment if need be, and install unless that has been done before.
install_once() {
    local stamp=$VENV/.installed-$1 wanted
    shift
    wanted=$({ echo "$@"; cat "$ROOT/pyproject.toml" "$CONSTRAINTS"; } | cksum)
    if [[ ! -x $VENV/bin/pip ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "Python 3.11 or later is needed; name one, as in PYTHON=python3.11 $0"
        "${PYTHON:-python3}" -m venv "$VENV"
    fi
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "installing into $VENV; the first time takes a few minutes" >&2
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$CONSTRAINTS" "$@"
        echo "$wanted" >"$stamp"
    fi
}
