"""What launch/gpu_check.sh runs: each part with a time limit, and their tables gathered in results.md."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import tables

ROOT = Path(__file__).parents[2]
RECIPES = ["flamingo", "grounded", "mae", "xvlm", "lora"]
SECONDS = {"tests": 200, "presets": 250, "probes": 130}  # together under ten minutes


def run(commands, logs, seconds):
    """Side by side. Returns each one's exit status, or None if it ran out of time."""
    deadline = time.monotonic() + seconds
    running = {}
    for name, command in commands.items():
        with open(logs / f"{name}.log", "w") as log, open(logs / f"{name}.err", "w") as errors:
            options = {"cwd": ROOT, "stdout": log, "stderr": errors, "start_new_session": True}
            running[name] = subprocess.Popen([sys.executable, "-u", *map(str, command)], **options)
    statuses = {}
    for name, process in running.items():
        try:
            statuses[name] = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            statuses[name] = None
    return statuses


def outcomes(report):
    """By test, without its recipe's name."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        problems = {child.tag for child in case} & {"failure", "error", "skipped"}
        test, _, parameters = case.get("name").removeprefix("test_").partition("[")
        details = parameters.rstrip("]").partition("-")[2]
        found[f"{test.replace('_', ' ')} {details and f'`{details}`'}".strip()] = "FAILED" if problems else "passed"
    return found


def tests(logs):
    options = ["-m", "pytest", "tests/test_gpu.py", "-m", "gpu", "-p", "no:cacheprovider", "-n", "2", "--durations=5"]
    commands = {
        name: [*options, "-k", name, f"--junitxml={logs}/{name}.xml", f"--basetemp={logs}/{name}"] for name in RECIPES
    }
    statuses = run(commands, logs, SECONDS["tests"])
    results = {name: outcomes(logs / f"{name}.xml") if statuses[name] in (0, 1) else {} for name in RECIPES}
    cases = sorted({case for found in results.values() for case in found}) or ["all"]
    rows = [[case, *(results[name].get(case, "FAILED to finish") for name in RECIPES)] for case in cases]
    return tables.markdown(["Test, on the demo", *RECIPES], rows)


def script(name, logs):
    """The tables that a benchmark prints."""
    command = [ROOT / "tests" / "bench" / f"{name}.py", "--device", "cuda"]
    status = run({name: command}, logs, SECONDS[name])[name]
    printed = (logs / f"{name}.log").read_text().splitlines()
    lines = [line for line in printed if line.startswith("|") or not line]
    if status != 0:
        lines += ["", f"{name} FAILED: {'out of time' if status is None else f'see {logs}/{name}.err'}"]
    return "\n".join(lines).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "gpu_check")
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=list(SECONDS))
    args = parser.parse_args()
    logs = args.logs.absolute()
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no CUDA device")
    logs.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    sections = []
    for part in args.only:
        sections.append(tests(logs) if part == "tests" else script(part, logs))
        print(sections[-1], end="\n\n", flush=True)
    machine = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} CPUs"
    heading = f"Measured on {machine}, with torch {torch.__version__}, in {time.monotonic() - began:.0f} s."
    (logs / "results.md").write_text("\n\n".join([heading, *sections]) + "\n")
    print(f"{heading} The tables are in {logs / 'results.md'}")
    sys.exit(any("FAILED" in section for section in sections))


if __name__ == "__main__":
    main()
