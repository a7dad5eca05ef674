#!/usr/bin/env bash
# Takes the command line of the original X-VLM's run.py:
#   launch/xvlm.sh --task itr_coco --dist 1 --output_dir out/coco --checkpoint 4m_base_model_state_step_199999.th
# --dist 1: all GPUs of this node. f4, l4: the first or the last four of them. gpuK: the K-th alone.
# --dist all: every node, each of which runs this; see launch/nodes.sh for NNODES, NODE_RANK and MASTER_ADDR.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

dist=1
flags=()
while [[ $# -gt 0 ]]; do
    case $1 in
        --dist) dist=${2:-} && shift && { [[ $# -eq 0 ]] || shift; } ;;
        --dist=*) dist=${1#*=} && shift ;;
        *) flags+=("$1") && shift ;;
    esac
done

IFS=, read -r -a gpus <<<"$(visible_gpus)"
case $dist in
    1) ;;
    all) exec "$ROOT/launch/nodes.sh" xvlm ${flags[@]+"${flags[@]}"} ;;
    f4 | l4)
        [[ ${#gpus[@]} -ge 4 ]] || fail "--dist $dist needs four GPUs, and ${#gpus[@]} are visible"
        [[ $dist == f4 ]] && first=0 || first=$((${#gpus[@]} - 4))
        gpus=("${gpus[@]:first:4}")
        ;;
    gpu[0-9] | gpu[1-9][0-9])
        [[ ${dist#gpu} -lt ${#gpus[@]} ]] || fail "--dist $dist names no GPU: ${#gpus[@]} are visible, counted from 0"
        gpus=("${gpus[${dist#gpu}]}")
        ;;
    *) fail "--dist cannot be '$dist'; choose from 1, all, f4, l4, gpu0, gpu1, ..." ;;
esac

[[ ${#gpus[@]} -gt 0 ]] || exec "$ROOT/launch/laptop.sh" xvlm ${flags[@]+"${flags[@]}"}
CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${gpus[*]}") exec "$ROOT/launch/gpu_node.sh" xvlm ${flags[@]+"${flags[@]}"}
