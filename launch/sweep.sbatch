#!/usr/bin/env bash
# A job array with one run for each value of a flag. Each saves and requeues like launch/slurm.sbatch.
#   sbatch --gpus 1 launch/sweep.sbatch RECIPE [flags]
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

read -r -a values <<<"$VALUES"
value=${values[${SLURM_ARRAY_TASK_ID:-0}]:?--array has more numbers than there are VALUES}
exec bash "$NANORECIPES/launch/slurm.sbatch" "$@" "--$FLAG" "$value" --out_dir "$SWEEP_DIR/$FLAG-$value"
