#!/usr/bin/env bash
# A job that saves before its time limit or a pre-emption, and goes on in the next one. From the repository's root:
#   sbatch --nodes 4 --gpus-per-node 8 --ntasks-per-node 8 launch/slurm.sbatch RECIPE [flags]
# Give one task to each GPU. sbatch's options win over the lines below; add your site's partition and account.
#SBATCH --job-name=nanorecipes
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

NANORECIPES=${NANORECIPES:-${SLURM_SUBMIT_DIR:-.}} # the repository; Slurm runs a copy of this file from elsewhere
MAX_RESTARTS=${MAX_RESTARTS:-200}
EXIT_WAIT=${EXIT_WAIT:-60} # seconds that the other ranks get once one has ended

# shellcheck source=launch/environment.sh
source "$NANORECIPES/launch/environment.sh"
choose_recipe "${1:-}"
# srun returns the highest status, so ranks killed at once would hide an error's status behind their signal's.
command=(srun --kill-on-bad-exit=0 --wait "$EXIT_WAIT" --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}")
command+=("$INTERPRETER" "$SCRIPT" "${@:2}")
[[ ${DRY_RUN:-0} == 0 ]] || start "${command[@]}"
[[ -n ${SLURM_JOB_ID:-} ]] || fail "start this with sbatch"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Rank 0, which runs on this node, stops when the first file appears, and writes the second if the run is not DONE.
export MASTER_ADDR NANORECIPES_STOP_FILE=$scratch/stop NANORECIPES_UNFINISHED_FILE=$scratch/unfinished
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

warned=0
trap 'warned=1; touch "$NANORECIPES_STOP_FILE"' USR1 # the time limit is near
trap 'touch "$NANORECIPES_STOP_FILE"' TERM           # pre-empted or cancelled: whether to requeue is Slurm's decision

"${command[@]}" &
step=$!
until wait "$step" && status=0 || status=$?; ! kill -0 "$step" 2>/dev/null; do :; done # a signal ends `wait` early
wait "$step" && status=0 || status=$?

if [[ $status -eq 0 && $warned -eq 1 && -e $NANORECIPES_UNFINISHED_FILE ]]; then
    [[ ${SLURM_RESTART_COUNT:-0} -lt $MAX_RESTARTS ]] || fail "not requeued: MAX_RESTARTS is $MAX_RESTARTS"
    job=$SLURM_JOB_ID # for one task of an array, this is the id of the whole array
    [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    echo "requeuing job $job"
    scontrol requeue "$job"
fi
exit "$status"
