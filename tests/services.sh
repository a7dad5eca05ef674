#!/usr/bin/env bash
# Install what the tests marked sdk, s3 and slurm need, and shellcheck. What cannot be had here is named; its tests skip.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/../launch/environment.sh"
SDK_VENV=${SDK_VENV:-$ROOT/.venv-sdk}

has() { command -v "$1" >/dev/null; }
from_conda_forge() { micromamba create --yes --quiet --prefix "$1" --channel conda-forge "${@:2}" >/dev/null; }

if ! { has slurmctld && has shellcheck && has ip; }; then
    if has apt-get && [[ $EUID -eq 0 ]]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            slurmctld slurmd slurm-client munge iproute2 shellcheck >/dev/null
    else
        echo "not installed, since that takes root and apt-get: Slurm, shellcheck" >&2
    fi
fi

if ! has micromamba; then
    echo "not installed, since that takes micromamba: SeaweedFS, Python 3.8" >&2
    exit 0
fi
[[ -x $ROOT/.venv-s3/bin/weed ]] || from_conda_forge "$ROOT/.venv-s3" seaweedfs
if [[ ! -e $SDK_VENV/.installed ]]; then # the Poplar SDK's versions, without PopTorch
    [[ -x $SDK_VENV/bin/python ]] || from_conda_forge "$SDK_VENV" python=3.8 pip
    "$SDK_VENV/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check torch==2.0.1 torchvision==0.15.2 'numpy<2' \
        fsspec pyyaml safetensors timm tqdm pytest
    touch "$SDK_VENV/.installed"
fi
