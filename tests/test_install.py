"""The installed package, from a wheel and from a git URL, used outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from harness import RECIPES, ROOT, column, loopback_only

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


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
