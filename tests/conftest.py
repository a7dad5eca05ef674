import os
import sys
import tempfile

import pytest

# Set before any recipe is imported, and inherited by every process that a test starts.
SCRATCH = tempfile.TemporaryDirectory(prefix="nanorecipes-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share their parent's
    os.environ["NANORECIPES_CACHE"] = os.path.join(SCRATCH.name, "cache")
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    OMP_NUM_THREADS="1",
    NANORECIPES_OUTAGE_SECONDS="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    **{f"WANDB_{kind}_DIR": os.path.join(SCRATCH.name, "wandb") for kind in ("DATA", "CACHE", "CONFIG")},
)
pytest.register_assert_rewrite("harness")

import harness  # noqa: E402

os.environ["PYTHONPATH"] = os.pathsep.join([str(harness.ROOT), str(harness.ROOT / "tests")])
sys.path.append(str(harness.PEERS))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    for marker in item.iter_markers("hub"):  # its arguments name the models
        from huggingface_hub import hf_hub_download

        for model in marker.args:
            try:
                hf_hub_download(model, "config.json")
            except OSError:
                pytest.skip(f"{model} cannot be downloaded")


def pytest_terminal_summary(terminalreporter):
    """A run without the fixtures passes too, so say what it has not checked."""
    reasons = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])]
    count = sum("NANORECIPES_FIXTURES" in reason for reason in reasons)
    if count:
        terminalreporter.section("not checked", yellow=True)
        terminalreporter.line(f"{count} tests were skipped because {harness.FIXTURES} lacks their files.")
        terminalreporter.line("They compare with the original projects' stored outputs, or run on real data.")
        terminalreporter.line("docs/developing.md says what is checked without them.")


@pytest.fixture(scope="session", params=list(harness.RECIPES))
def recipe(request):
    return harness.RECIPES[request.param]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """unbroken(recipe, flags, ranks): the folder of a finished run of `harness.demo`. Made once; do not change it."""
    runs = {}

    def run(recipe, flags="", ranks=1):
        if (recipe, flags, ranks) not in runs:
            folder = tmp_path_factory.mktemp("unbroken")
            harness.demo(recipe, folder, flags, ranks=ranks).succeeds()
            runs[recipe, flags, ranks] = folder
        return runs[recipe, flags, ranks]

    return run
