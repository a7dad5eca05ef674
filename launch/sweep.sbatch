#!/usr/bin/env bash
# A job array with one run for each value of a flag. Each saves and requeues like launch/slurm.sbatch.
#   sbatch --gpus 1 launch/sweep.sbatch RECIPE [flags]
# Each run gets a sub-folder of --out_dir or, without that flag, of SWEEP_DIR.
# With --mode predict, --mode embed or --dry_run, each gets its own --output: a.jsonl becomes a-lr-1e-4.jsonl.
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
writes_a_file=' --(mode[ =](predict|embed)|dry[-_]run(=true)?) '

flags=()
[[ " $* " =~ $writes_a_file ]] && output_is='file' || output_is='folder' # as in Graphcore's MAE
while [[ $# -gt 0 ]]; do
    case ${1%%=*} in
        --out_dir | --out-dir | --output_dir | --output | --work_dir) # the last three are the originals' names
            flag=${1%%=*}
            if [[ $1 == *=* ]]; then path=${1#*=}; else path=${2:?$1 needs a path} && shift; fi
            if [[ $flag == --output && $output_is == file ]]; then
                name=${path##*/}
                suffix=${name#"${name%.*}"}
                flags+=(--output "${path%"$suffix"}-$FLAG-${value//\//-}$suffix")
            else
                SWEEP_DIR=$path
            fi
            ;;
        "--$FLAG") echo "error: --$FLAG is what the sweep varies; set VALUES instead" >&2 && exit 1 ;;
        *) flags+=("$1") ;;
    esac
    shift
done

exec bash "$NANORECIPES/launch/slurm.sbatch" ${flags[@]+"${flags[@]}"} \
    "--$FLAG" "$value" --out_dir "${SWEEP_DIR%/}/$FLAG-$value"
