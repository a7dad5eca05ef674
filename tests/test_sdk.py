"""MAE on the Poplar SDK's Python 3.8 and torch 2.0.1, in the environment that tests/services.sh makes."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

PYTHON = Path(os.environ.get("SDK_VENV") or ROOT / ".venv-sdk", "bin", "python")
ON_TORCH = [  # parts of the names of the tests that are run there without the stand-in for PopTorch
    "killed_from_outside",
    "other_modes",
    "metas_file",
    "pickled_code",
    "probe_trains",
    "help_documents",
    "a_new_flag",
    "second_optimizer_is_scheduled",
]
SELECTIONS = {
    "ipu": ["mae/test_mae_ipu.py"],
    "edits": ["mae/test_mae_edits.py", "-k", "on_ipus"],
    "answers": ["mae/test_mae_answers.py", "-k", "holds_out_a_share or scores_from_the_file or is_silent"],
    "torch": [
        *["test_promises.py", "test_command_line.py", "test_edits.py", "mae/test_mae.py"],
        *["-k", " or ".join(ON_TORCH)],
    ],
}

pytestmark = [pytest.mark.sdk, pytest.mark.skipif(not PYTHON.exists(), reason="run tests/services.sh first")]


@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=SELECTIONS)
def test_passes_under_the_sdks_versions(selection, tmp_path):
    versions = "import sys, torch; assert sys.version_info[:2] == (3, 8) and torch.__version__.startswith('2.0.1')"
    subprocess.run([PYTHON, "-c", versions], check=True)
    command = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *selection]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
