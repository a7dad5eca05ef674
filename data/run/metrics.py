"""A run's records: config.json, eval.json, metrics.jsonl and curves.png, with copies for wandb and TensorBoard."""

from __future__ import annotations

import importlib.metadata
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from ..errors import first_line
from ..formats import files, text

PACKAGES = "nanorecipes torch torchvision transformers open_clip_torch timm numpy pillow safetensors".split()


def write_config(out_dir: str, config: Mapping[str, Any]) -> None:
    versions, commit = {"python": sys.version.split()[0]}, None
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout.strip() or None
    origin = {"command": sys.argv, "versions": versions, "git_commit": commit}
    text.write_json(files.join(out_dir, "config.json"), {**config, **origin})


def _strict(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity: they are written as null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}


def write_evaluation(out_dir: str, scores: Mapping[str, Any]) -> None:
    text.write_json(files.join(out_dir, "eval.json"), _strict(scores))


def lift(stage: str, out_dir: str) -> None:
    """Make the results of a run's last stage those of the run."""
    for name in ("config.json", "eval.json", "DONE"):
        if files.exists(files.join(stage, name)):
            files.write_bytes(files.join(out_dir, name), files.read_bytes(files.join(stage, name)))


def read_rows(url: str) -> Iterator[dict[str, Any]]:
    with files.open_binary(url) as file:
        for line in file:
            with suppress(ValueError):  # the line that a kill cut short
                yield json.loads(line)


class _Tee:
    def __init__(self, *streams: Any) -> None:
        self.streams = streams

    def write(self, message: str) -> None:
        for stream in self.streams:
            stream.write(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.streams[0], name)


@contextmanager
def copy_output(url: str) -> Iterator[None]:
    """Also write what is printed to a file: line by line if that is local, else at the end. "" means no file."""
    if not url:
        yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(files.locate(url)[1] if files.is_local(url) else f"{scratch}/log")
        files.write_bytes(str(path), b"")
        with open(path, "a", 1, "utf-8") as file, redirect_stdout(_Tee(sys.stdout, file)):  # type: ignore[type-var]
            yield
        if not files.is_local(url):
            files.write_bytes(url, path.read_bytes())


class Records:
    """The rows of a run that starts or resumes after `step`. Later rows are dropped, since those steps run again."""

    def __init__(self, config: dict[str, Any], step: int, warn: Callable[[str], None]) -> None:
        self.out_dir, self.warn = config["out_dir"], warn
        self.scratch = None if files.is_local(self.out_dir) else tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name if self.scratch else files.locate(self.out_dir)[1])
        self.path = self.folder / "metrics.jsonl"  # for a remote run a local copy, as objects cannot be appended to
        stored = files.join(self.out_dir, "metrics.jsonl")
        with files.create(str(self.path)) as kept:
            for row in read_rows(stored) if files.exists(stored) else []:
                if row["step"] <= step:
                    kept.write(json.dumps(row).encode() + b"\n")
        self.sinks: dict[str, Any] = {}
        if config["wandb"]:
            with self._optional("wandb"):
                self.sinks["wandb"] = self._start_wandb(config)
        if config["tensorboard"]:
            with self._optional("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                self.sinks["tensorboard"] = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1)

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a logger that fails never ends a run
            self.sinks.pop(name, None)
            self.warn(f"warning: going on without {name}: {first_line(error)}")

    def _start_wandb(self, config: dict[str, Any]) -> Any:
        import wandb

        id_file = files.join(self.out_dir, "wandb_id")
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
            file.write(json.dumps(_strict(row)) + "\n")
        if "wandb" in self.sinks:
            with self._optional("wandb"):
                self.sinks["wandb"].log({**row, **extra})
        if "tensorboard" in self.sinks:
            with self._optional("tensorboard"):
                for key, value in {**row, **extra}.items():
                    self.sinks["tensorboard"].add_scalar(key, value, row["step"])

    def flush(self, draw: bool) -> None:
        if "tensorboard" in self.sinks:
            with self._optional("tensorboard"):
                self.sinks["tensorboard"].flush()
        for path in [self.path, *self.folder.glob("tensorboard/*")] if self.scratch else []:
            files.write_bytes(files.join(self.out_dir, str(path.relative_to(self.folder))), path.read_bytes())
        if draw and self.path.stat().st_size:
            with self._optional("curves.png"), suppress(ImportError):  # matplotlib is an extra
                from .pictures import curves

                files.write_bytes(files.join(self.out_dir, "curves.png"), curves(read_rows(str(self.path))))

    def upload(self, folder: str) -> None:
        """Send a checkpoint to wandb as an artifact."""
        if "wandb" in self.sinks:
            with self._optional("the upload to wandb"), tempfile.TemporaryDirectory() as copy:
                for name in [] if files.is_local(folder) else files.names_in(folder):
                    Path(copy, name).write_bytes(files.read_bytes(files.join(folder, name)))
                local = files.locate(folder)[1] if files.is_local(folder) else copy
                self.sinks["wandb"].log_artifact(local, name=f"checkpoint-{self.sinks['wandb'].id}", type="model")

    def close(self) -> None:
        for name, sink in list(self.sinks.items()):
            with self._optional(name):
                sink.finish() if name == "wandb" else sink.close()
        if self.scratch:
            self.scratch.cleanup()
