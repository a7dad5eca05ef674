"""A run's records: config.json, eval.json, metrics.jsonl and curves.png, with copies for wandb and TensorBoard."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from ..errors import UserError, first_line
from ..formats import files, text

PACKAGES = [  # config.json states their versions
    "nanorecipes",
    "torch",
    "torchvision",
    "transformers",
    "open_clip_torch",
    "timm",
    "numpy",
    "pillow",
    "safetensors",
]

# ---------------------------------------------------------------------------------------------------------------------
# config.json and eval.json


def write_config(out_dir: str, config: Mapping[str, Any]) -> None:
    origin = {"command": sys.argv, "versions": _versions(), "git_commit": _git_commit()}
    text.write_json(files.join(out_dir, "config.json"), {**config, **origin})


def _versions() -> dict[str, str]:
    python, _, _ = sys.version.partition(" ")
    versions = {"python": python}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _git_commit() -> str | None:
    """The full hash, with "-dirty" after it if files were edited. None outside a clone."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    answer = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return answer.stdout.strip() or None


def _as_valid_json(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity: they are written as null."""
    valid = dict(row)
    for key, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            valid[key] = None
    return valid


def write_evaluation(out_dir: str, scores: Mapping[str, Any]) -> None:
    text.write_json(files.join(out_dir, "eval.json"), _as_valid_json(scores))


def keep_evaluation(out_dir: str, scores: Mapping[str, Any]) -> None:
    """Add a command's final scores to evaluations.jsonl, since the next command replaces eval.json."""
    url = files.join(out_dir, "evaluations.jsonl")
    earlier = files.read_bytes(url) if files.exists(url) else b""
    row = json.dumps({"command": sys.argv, **_as_valid_json(scores)})
    files.write_bytes(url, earlier + row.encode() + b"\n")


@functools.lru_cache(maxsize=None)
def hash_of_script(module: str) -> str:
    """Of a module's file, as it is when it is first asked for. Empty if there is none."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12] if file else ""


def lift(stage: str, out_dir: str) -> None:
    """Copy the results of a run's last stage from that stage's folder to the run's."""
    for name in ("config.json", "eval.json", "DONE"):
        source = files.join(stage, name)
        if files.exists(source):
            files.write_bytes(files.join(out_dir, name), files.read_bytes(source))


# ---------------------------------------------------------------------------------------------------------------------
# What is printed


class _Tee:
    """A stream that also writes to a copy."""

    def __init__(self, stream: TextIO, copy: TextIO) -> None:
        self.stream = stream
        self.copy = copy

    def write(self, message: str) -> None:
        self.stream.write(message)
        self.copy.write(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def copy_output(url: str) -> Iterator[None]:
    """Also write what is printed to a file: line by line if that is local, else at the end. "" means no file."""
    if not url:
        yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(files.locate(url).path) if files.is_local(url) else Path(scratch, "log")
        files.write_bytes(str(path), b"")  # makes its folder, or says clearly why it cannot
        with open(path, "a", buffering=1, encoding="utf-8") as file:
            tee = cast(TextIO, _Tee(sys.stdout, file))
            with redirect_stdout(tee):
                yield
        if not files.is_local(url):
            files.write_bytes(url, path.read_bytes())


# ---------------------------------------------------------------------------------------------------------------------
# metrics.jsonl


def read_rows(url: str) -> Iterator[dict[str, Any]]:
    with files.open_binary(url) as file:
        for line in file:
            with suppress(ValueError):  # the line that a kill cut short
                yield json.loads(line)


def flags_used(config: Mapping[str, Any]) -> list[str]:
    """Those that `Records` takes from a config."""
    for_wandb = ["wandb_project", "wandb_entity", "run_name"] if config["wandb"] else []
    return ["wandb", "tensorboard", *for_wandb]


class Records:
    """The rows of a run that starts or resumes after `step`. Later rows are dropped, since those steps run again.

    A remote object cannot be appended to, so a remote run writes to a local scratch folder, which `flush` uploads.
    """

    def __init__(self, config: dict[str, Any], step: int, warn: Callable[[str], None]) -> None:
        self.out_dir = config["out_dir"]
        self.warn = warn
        self.scratch = None if files.is_local(self.out_dir) else tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name if self.scratch else files.locate(self.out_dir).path)
        self.path = self.folder / "metrics.jsonl"
        self._keep_rows_up_to(step)

        self.sinks: dict[str, Any] = {}  # the loggers that are on: "wandb" and "tensorboard"
        if config["wandb"]:
            with self._optional("wandb"):
                self.sinks["wandb"] = self._start_wandb(config)
        if config["tensorboard"]:
            with self._optional("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                self.sinks["tensorboard"] = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1)

    def _keep_rows_up_to(self, step: int) -> None:
        stored = files.join(self.out_dir, "metrics.jsonl")
        with files.create(str(self.path)) as kept:
            if not files.exists(stored):
                return
            for row in read_rows(stored):
                if row["step"] <= step:
                    kept.write(json.dumps(row).encode() + b"\n")

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        """Around what must never end a run. A failure is reported, and the logger of this name is turned off."""
        try:
            yield
        except Exception as error:
            self.sinks.pop(name, None)
            self.warn(f"warning: going on without {name}: {first_line(error)}")

    def _start_wandb(self, config: dict[str, Any]) -> Any:
        import wandb

        id_file = files.join(self.out_dir, "wandb_id")  # so that every start of a run logs to the same wandb run
        if not files.exists(id_file):
            files.write_bytes(id_file, os.urandom(6).hex().encode())
        run = wandb.init(
            project=config["wandb_project"] or None,
            entity=config["wandb_entity"] or None,
            name=config["run_name"] or files.basename(self.out_dir),
            id=text.read_text(id_file),
            resume="allow",
            config=config,
            dir=str(self.folder),
        )
        run.define_metric("*", step_metric="step")  # a field, since wandb drops its own steps when they repeat
        return run

    def add(self, row: Mapping[str, Any], extra: Mapping[str, Any]) -> None:
        """`extra` goes only to wandb and TensorBoard."""
        with files.writing(str(self.path)), open(self.path, "a") as file:
            file.write(json.dumps(_as_valid_json(row)) + "\n")
        if "wandb" in self.sinks:
            with self._optional("wandb"):
                self.sinks["wandb"].log({**row, **extra})
        if "tensorboard" in self.sinks:
            with self._optional("tensorboard"):
                for key, value in {**row, **extra}.items():
                    self.sinks["tensorboard"].add_scalar(key, value, row["step"])

    def flush(self, draw: bool) -> None:
        """Bring the run's folder up to date. With `draw`, that includes curves.png."""
        if "tensorboard" in self.sinks:
            with self._optional("tensorboard"):
                self.sinks["tensorboard"].flush()
        if self.scratch:
            self._send([self.path, *self.folder.glob("tensorboard/*")])
            with self._optional("a copy of wandb's logs"):
                self._send(self._offline_logs())
        if draw and self.path.stat().st_size:
            with self._optional("curves.png"), suppress(ImportError):  # matplotlib is an extra
                from .pictures import curves

                png = curves(read_rows(str(self.path)))
                files.write_bytes(files.join(self.out_dir, "curves.png"), png)

    def _send(self, paths: Iterable[Path]) -> None:
        """From the scratch folder to the run's."""
        for path in paths:
            name = str(path.relative_to(self.folder))
            files.write_bytes(files.join(self.out_dir, name), path.read_bytes())

    def _offline_logs(self) -> list[Path]:
        """What `wandb sync` needs. Offline, wandb has no other copy."""
        patterns = ("wandb/offline-run-*/*.wandb", "wandb/offline-run-*/files/**/*")
        return [path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()]

    def upload(self, folder: str) -> None:
        """Send a checkpoint to wandb as an artifact."""
        if "wandb" not in self.sinks:
            return
        run = self.sinks["wandb"]
        with self._optional("the upload to wandb"), _as_local_folder(folder) as local:
            run.log_artifact(local, name=f"checkpoint-{run.id}", type="model")

    def close(self) -> None:
        if "wandb" in self.sinks:
            with self._optional("wandb"):
                self.sinks["wandb"].finish()
        if "tensorboard" in self.sinks:
            with self._optional("tensorboard"):
                self.sinks["tensorboard"].close()
        if self.scratch:
            if self._offline_logs():
                with self._optional("wandb's logs"):
                    self._keep_offline_logs()
            self.scratch.cleanup()

    def _keep_offline_logs(self) -> None:
        try:
            with files.impatient():  # the run may be ending because of an outage
                self._send(self._offline_logs())
            place = files.join(self.out_dir, "wandb")
        except UserError:
            place = str(files.cache_dir() / "wandb")
            for run in self.folder.glob("wandb/offline-run-*"):
                shutil.copytree(run, Path(place, run.name), ignore=shutil.ignore_patterns("logs"))
        self.warn(f"wandb's offline logs are in {place}; give a local copy of them to `wandb sync`")


@contextmanager
def _as_local_folder(folder: str) -> Iterator[str]:
    """The folder's own path or, if it is remote, that of a passing copy."""
    if files.is_local(folder):
        yield files.locate(folder).path
        return
    with tempfile.TemporaryDirectory() as copy:
        for name in files.names_in(folder):
            content = files.read_bytes(files.join(folder, name))
            Path(copy, name).write_bytes(content)
        yield copy
