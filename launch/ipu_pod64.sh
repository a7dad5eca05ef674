#!/usr/bin/env bash
# A POD64: poprun starts one process on each of four hosts, which must all see this folder, the data and --out_dir.
#   HOSTS=host1,host2,host3,host4 launch/ipu_pod64.sh mae --data_path imagenet/ [flags]
# First source the Poplar SDK's `enable` script and activate the environment that has its poptorch wheel.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

HOSTS=${HOSTS:-host1,host2,host3,host4}
INTERFACE=${INTERFACE:-eno1} # the network between the hosts
VIPU_SERVER=${VIPU_SERVER:-${HOSTS%%,*}}
VIPU_PARTITION=${VIPU_PARTITION:-pod64}
VIPU_ALLOCATION=${VIPU_ALLOCATION:-c1}
REPLICAS=${REPLICAS:-16}
EXECUTABLE_CACHE=${EXECUTABLE_CACHE:-$ROOT/runs/executables}
SDK_PYTHON=${SDK_PYTHON:-$(command -v python3)}
PRESET=${PRESET:-vit_base_pod64}

choose_recipe "${1:-}"
# The IPUs reduce the gradients. The hosts agree on losses, stops and checkpoints over gloo.
export MASTER_ADDR=${HOSTS%%,*} GLOO_SOCKET_IFNAME=$INTERFACE IPUOF_VIPU_API_TIMEOUT=3600 POPLAR_LOG_LEVEL=WARN
export POPLAR_ENGINE_OPTIONS='{"opt.enableMultiAccessCopies": "false", "target.hostSyncTimeout": 3000}'
passed_on=(OPAL_PREFIX LD_LIBRARY_PATH PATH PYTHONPATH CPATH POPLAR_SDK_ENABLED POPLAR_ENGINE_OPTIONS POPLAR_LOG_LEVEL
    IPUOF_VIPU_API_TIMEOUT MASTER_ADDR GLOO_SOCKET_IFNAME)
start poprun --host "$HOSTS" --num-instances "$(awk -F, '{ print NF }' <<<"$HOSTS")" \
    --num-replicas "$REPLICAS" --ipus-per-replica 4 \
    --vipu-server-host "$VIPU_SERVER" --vipu-partition "$VIPU_PARTITION" --vipu-allocation "$VIPU_ALLOCATION" \
    --vipu-server-timeout 3600 --update-partition yes --remove-partition no \
    --executable-cache-path "$EXECUTABLE_CACHE" \
    --mpi-global-args="--mca oob_tcp_if_include $INTERFACE --mca btl_tcp_if_include $INTERFACE" \
    --mpi-local-args="${passed_on[*]/#/-x }" \
    "$SDK_PYTHON" "$SCRIPT" --device ipu --preset "$PRESET" --executable_cache "$EXECUTABLE_CACHE" "${@:2}"
