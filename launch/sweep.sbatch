#!/usr/bin/env bash
# A job array with one run for each value of a flag. Each saves and requeues like launch/slurm.sbatch.
#   sbatch --gpus 1 launch/sweep.sbatch RECIPE [flags]
# Each run gets a sub-folder of --out_dir or, without that flag, of SWEEP_DIR.
#SBATCH --job-name=nanorecipes-sweep
#SBATCH --array=0-2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export NANORECIPES=${NANORECIPES:-${SLURM_SUBMIT_DIR:-.}}
FLAG=${FLAG:-lr}
VALUES=${VALUES:-1e-4 3e-4 1e-3} # as many as --array has numbers
SWEEP_DIR=${SWEEP_DIR:-runs/sweep}

flags=()
while [[ $# -gt 0 ]]; do
    case ${1%%=*} in
        --out_dir | --out-dir | --output_dir | --output | --work_dir) # the last three are the originals' names
            if [[ $1 == *=* ]]; then SWEEP_DIR=${1#*=}; else SWEEP_DIR=${2:?$1 needs a folder} && shift; fi
            ;;
        "--$FLAG") echo "error: --$FLAG is what the sweep varies; set VALUES instead" >&2 && exit 1 ;;
        *) flags+=("$1") ;;
    esac
    shift
done

read -r -a values <<<"$VALUES"
value=${values[${SLURM_ARRAY_TASK_ID:-0}]:?--array has more numbers than there are VALUES}
exec bash "$NANORECIPES/launch/slurm.sbatch" ${flags[@]+"${flags[@]}"} \
    "--$FLAG" "$value" --out_dir "${SWEEP_DIR%/}/$FLAG-$value"
