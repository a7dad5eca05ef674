"""The launchers' commands, and the README's."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import RECIPES, ROOT, column, loopback_only

WITHOUT_A_RECIPE = {"environment.sh", "gpu_check.sh", "speedrun.sh", "xvlm.sh"}
LAUNCHERS = sorted({path.name for path in (ROOT / "launch").iterdir()} - WITHOUT_A_RECIPE)


def launch(script, *argv, isolate=(), cwd=ROOT, **variables):
    environment = {**os.environ, "VENV": sys.prefix, "CUDA_VISIBLE_DEVICES": "", **variables}
    command = [*isolate, ROOT / "launch" / script, *map(str, argv)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600, check=False)


def dry(script, *argv, **variables):
    result = launch(script, *argv, DRY_RUN="1", **variables)
    assert result.returncode == 0, result.stderr
    return shlex.split(result.stdout)


@pytest.mark.parametrize("script", LAUNCHERS)
def test_every_launcher_takes_any_recipe_and_passes_its_flags_on(script):
    flags = ["--prompt", "a b; $(c) *", "--log", ""]
    for name, file in [("flamingo", "flamingo"), ("mae", "mae_ipu"), ("train_xvlm.py", "xvlm"), ("lora", "lora_gpt2")]:
        command = dry(script, name, *flags, CUDA_VISIBLE_DEVICES="0,1")
        after = command[command.index(f"{ROOT}/train_{file}.py") :]
        assert after[after.index("--prompt") :][:4] == flags
    refused = launch(script, "gpt5", DRY_RUN="1")
    assert refused.returncode == 1 and "choose from: flamingo lora_gpt2 mae_ipu xvlm" in refused.stderr


@pytest.mark.parametrize("script", LAUNCHERS)
@pytest.mark.parametrize("flags", ["--dry_run --world_size 8", "--mode predict --init a --inputs b --text c"])
def test_every_launcher_passes_the_other_modes_on(script, flags):
    assert f" {flags}" in " ".join(dry(script, "mae", *flags.split(), CUDA_VISIBLE_DEVICES="0,1"))


@pytest.mark.parametrize("mode", ["--mode predict", "--mode=embed", "--dry_run"])
def test_each_run_of_a_sweep_answers_into_its_own_file(mode):
    command = dry("sweep.sbatch", "mae", "--output", "v1.0/a b.csv", *mode.split(), SLURM_ARRAY_TASK_ID="1")
    assert command[command.index("--output") + 1] == "v1.0/a b-lr-3e-4.csv" and command[-1] == "runs/sweep/lr-3e-4"


@pytest.mark.parametrize(("array", "job"), [({}, "36"), ({"ARRAY_JOB_ID": "36", "ARRAY_TASK_ID": "2"}, "36_2")])
def test_a_job_that_is_warned_requeues_itself_alone(tmp_path, array, job):
    commands = {
        "srun": """kill -USR1 $PPID
            until [ -e "$NANORECIPES_STOP_FILE" ]; do sleep 0.01; done
            touch "$NANORECIPES_UNFINISHED_FILE" """,
        "scontrol": '[ "$1" != requeue ] || echo "scontrol $*"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {f"SLURM_{name}": value for name, value in {"JOB_ID": "36", "JOB_NODELIST": "n1", **array}.items()}
    result = launch("slurm.sbatch", "mae", PATH=f"{tmp_path}:{os.environ['PATH']}", **slurm)
    assert result.returncode == 0 and result.stdout.splitlines()[-1] == f"scontrol requeue {job}", result.stderr


def test_site_settings():
    assert "--nproc_per_node 3" in " ".join(dry("gpu_node.sh", "mae", CUDA_VISIBLE_DEVICES="4,5,7"))
    assert "no GPU is visible" in launch("gpu_node.sh", "mae").stderr
    assert "set MASTER_ADDR" in launch("nodes.sh", "mae", NNODES="2").stderr
    pod = dry("ipu_pod64.sh", "mae", HOSTS="a,b")
    assert pod[:5] == ["poprun", "--host", "a,b", "--num-instances", "2"] and any(
        "-x MASTER_ADDR" in word for word in pod
    )
    assert dry("sweep.sbatch", "lora", SLURM_ARRAY_TASK_ID="1")[-4:] == [
        "--lr",
        "3e-4",
        "--out_dir",
        "runs/sweep/lr-3e-4",
    ]


def test_dollar_signs_survive_torchrun():
    from torch.distributed.elastic.utils import macros

    command = dry("gpu_node.sh", "lora", "--prompt", "$, $$ or $$$", CUDA_VISIBLE_DEVICES="0,1")
    assert macros.substitute(command, "0")[-1] == "$, $$ or $$$"


@pytest.mark.parametrize("given", [["--out_dir", "a b/"], ["--work_dir=a b"], ["--output", "a b"]])
def test_a_sweep_stays_within_the_folder_that_is_given(given):
    command = dry("sweep.sbatch", "lora", *given, "--seed", "1", SLURM_ARRAY_TASK_ID="1")
    assert command[-6:] == ["--seed", "1", "--lr", "3e-4", "--out_dir", "a b/lr-3e-4"]
    assert "VALUES" in launch("sweep.sbatch", "lora", "--lr", "1", DRY_RUN="1").stderr


@pytest.mark.parametrize(("dist", "gpus"), [("1", "2,3,4,5,6"), ("f4", "2,3,4,5"), ("l4", "3,4,5,6"), ("gpu1", "3")])
def test_the_original_xvlm_launchers_command_line(dist, gpus):
    command = dry("xvlm.sh", "--task", "vqa", "--dist", dist, "--output_dir", "a b", CUDA_VISIBLE_DEVICES="2,3,4,5,6")
    assert command[1] == f"CUDA_VISIBLE_DEVICES={gpus}" and command[-4:] == ["--task", "vqa", "--output_dir", "a b"]
    assert command[command.index("--nproc_per_node") + 1] == str(len(gpus.split(",")))


def test_xvlm_on_other_hardware():
    assert "--nnodes" in dry("xvlm.sh", "--dist=all", NNODES="2", MASTER_ADDR="a")
    assert dry("xvlm.sh", "--dist", "1", "--task", "nlvr")[1:] == [f"{ROOT}/train_xvlm.py", "--task", "nlvr"]
    for dist in ("gpu8", "f4", "2"):
        assert f"--dist {dist}" in launch("xvlm.sh", "--dist", dist, CUDA_VISIBLE_DEVICES="0").stderr.replace(
            "cannot be '", ""
        )


def test_exit_statuses_are_passed_on(tmp_path):
    assert "--stepz is not a flag" in launch("laptop.sh", "lora", "--stepz").stderr
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").write_text("#!/bin/sh\nexit 42\n")
    (tmp_path / "bin" / "python").chmod(0o755)
    for script in ("laptop.sh", "gpu_node.sh", "nodes.sh", "ipu_pod16.sh", "gpu_check.sh"):
        variables = {"VENV": str(tmp_path), "SDK_PYTHON": f"{tmp_path}/bin/python", "NPROC_PER_NODE": "2"}
        assert launch(script, "mae", **variables).returncode == 42


@pytest.mark.thorough
def test_two_machines_without_a_scheduler(unbroken, tmp_path):
    recipe = RECIPES["mae"]
    flags = f"--preset demo --device cpu --steps 6 --log_every 1 {recipe.flags} --out_dir {tmp_path} --log notes"
    both = f'NODE_RANK=1 "$0" mae {flags} & NODE_RANK=0 "$0" mae {flags} && wait $!'
    result = launch("nodes.sh", isolate=[*loopback_only(), "bash", "-c", both], NNODES="2", MASTER_ADDR="127.0.0.1")
    assert result.returncode == 0, result.stderr
    assert column(tmp_path) == column(unbroken(recipe, "", 2)) and list(tmp_path.glob("notes_*.log"))


@pytest.mark.thorough
def test_the_readmes_commands(tmp_path):
    """As they stand, but each training takes two updates, and the tests do not start themselves."""
    if not Path(sys.prefix, "bin", "activate").exists():
        pytest.skip("not in a virtual environment")
    for path in ROOT.iterdir():
        if path.suffix == ".py" or path.name in ("data", "launch"):
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    lines = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)).splitlines()
    commands = [line.partition("#")[0].strip() for line in lines]
    commands = [line for line in commands if line and not line.startswith("python")]  # test_install.py runs those
    assert commands[:2] == ["launch/quickstart.sh", "tests/run.sh"]
    script = ["set -e"]
    for command in commands[:1] + commands[2:]:
        if command.startswith("sbatch"):  # test_slurm.py runs that launcher
            command = f"DRY_RUN=1 {command[command.index('launch/') :]}"
        trains = "quickstart" in command
        script.append(command.replace("launch/", f"{ROOT}/launch/") + " --steps 2 --eval_samples 2" * trains)
    environment = {**os.environ, "VENV": sys.prefix}
    result = subprocess.run(
        ["bash", "-c", "\n".join(script)], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "runs/flamingo-openflamingo-demo/DONE").exists()


def test_the_manual_names_only_files_and_flags_that_exist():
    import importlib

    modules = [importlib.import_module(recipe.module) for recipe in RECIPES.values()]
    known = {name for module in modules for name in vars(module.Config())}
    for name in ("flamingo", "mae", "xvlm", "lora"):
        known.update(importlib.import_module(f"data.{name}.flags").OLD_FLAGS)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        content = page.read_text().replace("\\\n", " ")
        for target in re.findall(r"\]\((?!http)([^)#]+)", content):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for path in re.findall(r"(?<![\w/])(?:(?:launch|tests)/[\w/.]*\w|data/[\w/]*\.py)", content):
            assert (ROOT / path).exists(), f"{page.name}: {path}"
        for command in re.findall(r"train_\w+\.py( --[^\n`#]*)", content):
            assert {flag.replace("-", "_") for flag in re.findall(r" --([\w-]+)", command)} <= {
                *known,
                "help",
                "help_all",
            }, command
