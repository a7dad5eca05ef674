"""What `from_pretrained` returns: a model for another program, whose output, launcher and seed it leaves alone."""

from __future__ import annotations

import copy
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..batching import sources
from ..console import as_library
from ..errors import UserError
from ..formats.records import Wanted
from . import answers
from .answers import Answerer, Inputs, Listed
from .fields import AnyConfig
from .writers import Row

DATA_FILE = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|txt|gz|zip)", re.IGNORECASE)


class Predictor:
    """`model` is the network, and `config` has its flags. A wrong argument raises a UserError."""

    def __init__(
        self, cfg: AnyConfig, device: torch.device, answerer: Answerer | None, embedder: Answerer | None = None
    ) -> None:
        either = answerer or embedder
        assert either
        self.config = cfg
        self.device = device
        self.answerer = answerer
        self.embedder = embedder
        self.model = either.model.eval()

    def predict(self, inputs: Any) -> list[Row]:
        """The rows that --mode predict writes: for each input its own columns, and `prediction` or `error`.

        `inputs` is a list of paths, PIL images, texts or dicts of columns; one of those; or what --inputs takes.
        """
        if not self.answerer:
            raise UserError("this model has no answers to give; use embed(), or fine-tune it for a task")
        with quietly():
            return answers.rows(self.open(inputs, self.answerer.wanted), self.answerer, self.device)

    def embed(self, inputs: Any) -> Tensor:
        """(N, D) on the CPU, a row for each input. A tensor has no place for an error, so a bad input raises it."""
        if not self.embedder:
            raise UserError("this model has no embeddings; use predict()")
        with quietly():
            opened = self.open(inputs, self.embedder.wanted)
            found = answers.embeddings(self.config, opened, self.embedder, self.device)
        for row in found.rows:
            if "error" in row:
                raise UserError(row["error"])
        return found.vectors

    def open(self, inputs: Any, wanted: Wanted) -> Inputs:
        if _names_data(inputs, wanted):
            cfg = copy.copy(self.config)
            cfg.inputs = os.fspath(inputs)
            return sources.open_inputs(cfg, wanted, lambda work: work())
        if hasattr(inputs, "iterrows"):  # a data frame, which would yield the names of its columns
            inputs = inputs.to_dict("records")
        is_one = isinstance(inputs, (str, bytes, Mapping)) or not hasattr(inputs, "__iter__")
        return Listed(sources.of_items([inputs] if is_one else list(inputs), wanted))


def _names_data(inputs: Any, wanted: Wanted) -> bool:
    """A lone text is a path. To a model that takes no images it is a prompt, unless it is or looks like a file's."""
    if not isinstance(inputs, str):
        return isinstance(inputs, os.PathLike)
    takes_images = "image" in {*wanted.required, *wanted.optional}
    return takes_images or os.path.exists(inputs) or bool(DATA_FILE.fullmatch(inputs))


@contextmanager
def loading(
    path: str | os.PathLike[str],
    device: str | torch.device,
    settings: Mapping[str, Any],
    parse_config: Callable[[Sequence[str]], AnyConfig],
) -> Iterator[tuple[AnyConfig, torch.device]]:
    """Around the body of a `from_pretrained`: yields the config of a run, checkpoint or export, and the device."""
    path = os.fspath(path)
    place = _device_named(str(device))
    command = ["--mode=predict", f"--init={path}"]
    for name, value in settings.items():
        command += [f"--{name}", *map(str, value)] if isinstance(value, (list, tuple)) else [f"--{name}={value}"]
    with quietly():
        if not path:
            raise UserError("from_pretrained needs the path of a run, a checkpoint or an export")
        yield parse_config(command), place


def _device_named(name: str) -> torch.device:
    """Unlike a command, this neither makes a GPU the current one nor turns TF32 on."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if kind not in present or (number and number not in map(str, range(counts[kind]))):
        raise UserError(f"the device {name} is not available here; choose from {', '.join(present)}")
    return torch.device(kind, int(number)) if number else torch.device(kind)


@contextmanager
def quietly() -> Iterator[None]:
    """As one process, without output, and with the caller's random state and logging as they were afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with as_library(), warnings.catch_warnings(), _no_logging(), torch.random.fork_rng(gpus):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _no_logging() -> Iterator[None]:
    """Loading a model also lowers transformers' own verbosity and turns off its bars, which is undone here."""
    theirs = sys.modules.get("transformers.utils.logging")
    verbosity, has_bars = (
        (theirs.get_verbosity(), theirs.is_progress_bar_enabled()) if theirs else (logging.WARNING, True)
    )
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(disabled)
        theirs = sys.modules.get("transformers.utils.logging")
        if theirs:
            theirs.set_verbosity(verbosity)
        if theirs and has_bars:
            theirs.enable_progress_bar()
