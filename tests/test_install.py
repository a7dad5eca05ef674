"""The installed package, from a wheel and from a git URL, used outside the checkout."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys

import answering
import pytest
from harness import RECIPES, ROOT, column, loopback_only
from PIL import Image

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with an installation of each kind."""
    folder = tmp_path_factory.mktemp("install")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "runs", "shards", "build"))
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -q -m test"):
        run("git", *command.split(), cwd=source)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    for kind, what in [("wheel", next(folder.glob("*.whl"))), ("git", f"git+{source.as_uri()}")]:
        run(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder / kind, what)
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_one_package_with_every_script_and_nothing_else(installed, kind):
    site = installed / kind
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"nanorecipes", "bin"}
    shipped = {path.relative_to(site / "nanorecipes"): path.read_bytes() for path in site.rglob("*.py")}
    assert shipped == {
        path.relative_to(ROOT): path.read_bytes() for path in [*ROOT.glob("*.py"), *ROOT.glob("data/**/*.py")]
    }


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "kind"), [("flamingo", "wheel"), ("lora", "git"), ("mae", "git"), ("xvlm", "wheel")])
def test_torchrun_starts_the_installed_module(unbroken, installed, tmp_path, monkeypatch, name, kind):
    recipe, reference = RECIPES[name], unbroken(RECIPES[name], "", 2)
    monkeypatch.setenv("PYTHONPATH", str(installed / kind))
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 -m".split()
    flags = f"nanorecipes.{recipe.module} --preset demo --device cpu --steps 6 --log_every 1 {recipe.flags}".split()
    run(*loopback_only(), sys.executable, *torchrun, *flags, cwd=tmp_path)
    assert column(next(tmp_path.glob("runs/*-demo"))) == column(reference)


FROM_PYTHON = """
import importlib, json, sys
script = importlib.import_module(f"nanorecipes.{sys.argv[1]}")
rows = script.from_pretrained("moved", device="cpu").predict(sys.argv[2])
assert "common" not in sys.modules and "data" not in sys.modules
with open("python.json", "w") as file:
    json.dump(rows, file)
"""


@pytest.mark.thorough
def test_from_a_table_to_answers_with_the_wheel(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed / "wheel"))
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / "cache"))
    (tmp_path / "pairs.csv").write_text("prompt,response\n" + "".join(f"red {n},circle\n" for n in range(20)))
    script = [sys.executable, "-m", "nanorecipes.train_lora_gpt2", "--device", "cpu"]
    run(
        *script,
        *"--preset demo --steps 2 --train_data pairs.csv --val_fraction 0.3 --out_dir run".split(),
        cwd=tmp_path,
    )
    run(*script, *"--mode export --out_dir run".split(), cwd=tmp_path)
    (tmp_path / "run" / "export").rename(tmp_path / "moved")
    for folder in ("run", "cache"):
        shutil.rmtree(tmp_path / folder)

    run(*script, *"--mode predict --init moved --inputs pairs.csv".split(), cwd=tmp_path)
    assert run(sys.executable, "-c", FROM_PYTHON, "train_lora_gpt2", "pairs.csv", cwd=tmp_path) == ""
    rows = answering.read(tmp_path / "predictions.jsonl")
    assert [list(row) for row in rows] == [["prompt", "response", "prediction"]] * 20
    assert json.loads((tmp_path / "python.json").read_text()) == rows


def write_a_users_files(folder):
    """Those that the README names."""
    captions = ["image,caption"]
    for colour in ("red", "blue"):
        (folder / "photos" / colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (60 + number, 40), colour).save(folder / "photos" / colour / f"{number}.jpg")
            captions.append(f"photos/{colour}/{number}.jpg,A {colour} wall.")
    Image.new("RGB", (60, 40), "red").save(folder / "cat.jpg")
    (folder / "captions.csv").write_text("\n".join(captions))
    (folder / "pairs.csv").write_text("prompt,response\n" + "".join(f"{n} plus 1,{n + 1}\n" for n in range(20)))
    (folder / "prompts.csv").write_text("prompt\n30 plus 1\n")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "answers"),
    [
        pytest.param("train_flamingo", 20, marks=pytest.mark.hub("facebook/dinov2-small", "EleutherAI/pythia-70m")),
        pytest.param("train_mae_ipu", 20, marks=pytest.mark.hub("facebook/vit-mae-base")),
        pytest.param("train_xvlm", 1, marks=pytest.mark.hub("google/vit-base-patch16-224", "bert-base-uncased")),
        pytest.param("train_lora_gpt2", 1, marks=pytest.mark.hub("gpt2")),
    ],
)
def test_the_readme_leads_from_own_files_to_answers(installed, tmp_path, monkeypatch, script, answers):
    monkeypatch.setenv("PYTHONPATH", str(installed / "wheel"))
    write_a_users_files(tmp_path)
    readme = (ROOT / "README.md").read_text()
    train, predict = map(shlex.split, re.findall(rf"^python {script}\.py (.*)", readme, re.MULTILINE)[:2])
    command = [sys.executable, "-m", f"nanorecipes.{script}"]
    run(*command, *train, "--steps", 1, "--global_batch", 2, cwd=tmp_path)
    run(*command, *predict, cwd=tmp_path)
    output = tmp_path / predict[-1]
    with open(output, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file)) if output.suffix == ".csv" else answering.read(output)
    assert len(rows) == answers and all("prediction" in row and not row.get("error") for row in rows)

    (lines,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    if script in lines:
        assert run(sys.executable, "-c", lines, cwd=tmp_path).startswith("[{'image': 'cat.jpg', 'prediction': ")
