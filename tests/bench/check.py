"""What launch/gpu_check.sh runs: the gpu tests, then every benchmark, each with a time limit, and one table of all."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
BENCHMARKS = {  # batches large enough for a GPU
    "flamingo": [],
    "grounded": ["--batch", "4"],
    "mae": ["--batch", "64", "--case", "update"],
    "xvlm": ["--batch", "32", "--gallery", "200"],
    "lora": [],
}
TEST_SECONDS, BENCHMARK_SECONDS = 280, 60  # together under ten minutes


def run(commands, logs, seconds):
    """Side by side. Returns each one's exit status, or None if it ran out of time."""
    deadline, running = time.monotonic() + seconds, []
    for name, command in commands.items():
        with open(logs / f"{name}.log", "w") as log:
            options = {"cwd": ROOT, "stdout": log, "stderr": log, "start_new_session": True}
            running.append(subprocess.Popen([sys.executable, *map(str, command)], **options))
    statuses = []
    for process in running:
        try:
            statuses.append(process.wait(max(0, deadline - time.monotonic())))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            statuses.append(None)
    return dict(zip(commands, statuses))


def test_rows(logs):
    options = ["-m", "pytest", "tests/test_gpu.py", "-m", "gpu", "-p", "no:cacheprovider"]
    commands = {
        f"tests-{n}": [*options, "-k", n, f"--junitxml={logs}/tests-{n}.xml", f"--basetemp={logs}/{n}"]
        for n in BENCHMARKS
    }
    for name, status in run(commands, logs, TEST_SECONDS).items():
        if status not in (0, 1):
            yield name, f"FAILED: {'out of time' if status is None else 'did not start'}"
            continue
        for case in ElementTree.parse(logs / f"{name}.xml").iter("testcase"):
            outcome = {child.tag for child in case} & {"failure", "error", "skipped"}
            yield case.get("name").partition("[")[2].rstrip("]"), f"FAILED: {outcome.pop()}" if outcome else "passed"


def benchmark_rows(logs, device):
    for name, flags in BENCHMARKS.items():
        command = [ROOT / "tests" / "bench" / f"{name}.py", "--device", device, "--rounds", 5, *flags]
        (status,) = run({name: command}, logs, BENCHMARK_SECONDS).values()
        title = name
        for line in (logs / f"{name}.log").read_text().splitlines():
            title = title if line.startswith(" ") or not line else line
            if ", peak " in line:
                yield title, " ".join(line.split())
        if status != 0:
            yield f"benchmark {name}", f"FAILED: {'out of time' if status is None else f'see {logs}/{name}.log'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "gpu_check")
    logs = parser.parse_args().logs.absolute()
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no CUDA device")
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    rows = [*test_rows(logs), *benchmark_rows(logs, "cuda")]
    width = max(len(name) for name, _ in rows)
    print("\n".join(f"{name:<{width}}  {result}" for name, result in rows))
    sys.exit(any(result.startswith("FAILED") for _, result in rows))


if __name__ == "__main__":
    main()
