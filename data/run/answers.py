"""--mode predict and --mode embed: one row for each input, in order, whatever the batch size and the number of ranks.

A recipe says, in an `Answerer`, how an input is read and how a batch is answered. The ranks take the batches in turn,
and rank 0 writes. `gather` and `on_rank_0` are common.py's.
"""

from __future__ import annotations

import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, List, NamedTuple, Union

import torch
from torch import Tensor, nn

from ..batching import loader, sources
from ..console import as_library, has_terminal, rank, say, world_size
from ..errors import Rejected, UserError, blame
from ..formats import files, weights
from ..formats.fingerprints import short_hash
from ..formats.records import Record, Wanted
from . import effects, fields, flags, metrics, outputs, writers
from .fields import AnyConfig
from .outputs import Output
from .writers import Row

SECONDS_BETWEEN_LINES = 30  # of progress in a log file


class Answerer(NamedTuple):
    """What a recipe provides. `read` and `collate` run in the loader's workers, and `answer` as if it were alone."""

    read: Callable[[Record], Any]  # an input -> a sample. A Rejected or a UserError becomes that input's `error`
    answer: Callable[[Any], Any]  # a batch on the device -> a dict with "prediction" for each sample, or (B, D) vectors
    batch_size: int
    model: nn.Module
    wanted: Wanted  # the columns of an input
    collate: Callable[[list[Any]], Any] = list  # samples -> a batch
    also: Any = None  # JSON: what decides the answers, besides the weights, the inputs and the run's flags


class Listed(List[Record]):
    """Inputs that are in memory."""

    def fingerprint(self) -> str:
        return short_hash(json.dumps([record.row for record in self]).encode())

    def ranges(self, places: Any) -> list[files.Range]:
        return []  # nothing is fetched ahead


Inputs = Union[sources.Source, Listed]


def _alone(items: list[Any]) -> list[Any]:
    return items


def _here(work: Callable[[], Any]) -> Any:
    return work()


# ---------------------------------------------------------------------------------------------------------------------
# From inputs to rows


@dataclass
class _Preparer:
    """What the loader's workers run: the numbers of some inputs in; their rows so far and a batch out."""

    inputs: Inputs
    read: Callable[[Record], Any]
    collate: Callable[[list[Any]], Any]

    def __call__(self, numbers: range) -> tuple[list[Row], Any]:
        rows = []
        samples = []
        with files.reading_ahead(self.inputs.ranges([(0, number) for number in numbers])):
            for record in (self.inputs[number] for number in numbers):
                row = _beside(record.row, ["prediction", "error"])
                try:
                    if record.error:
                        raise UserError(record.error)
                    samples.append(self.read(record))
                except (Rejected, UserError) as error:
                    if isinstance(self.inputs, sources.Source) and str(error).startswith("cannot read "):
                        raise  # the storage fails, not the input: the same command will try it again
                    row["error"] = _located(error, record.where)
                rows.append(row)
        return rows, self.collate(samples) if samples else None


def _located(error: Exception, where: str) -> str:
    problem = (error.detail or error.reason) if isinstance(error, Rejected) else str(error)
    return problem if where in problem else f"{where}: {problem}"


def _beside(own: Row, added: Sequence[str]) -> Row:
    """An input's own columns. One that has the name of a column to be added gets `input_` before it."""

    def free(name: str) -> str:
        return free(f"input_{name}") if name in added or name in own else name

    return {free(name) if name in added else name: value for name, value in own.items()}


def _answered(rows: list[Row], batch: Any, answerer: Answerer) -> list[Row]:
    readable = [number for number, row in enumerate(rows) if "error" not in row]
    if readable:
        with torch.no_grad(), as_library():  # as one process, since the ranks have different batches
            found = answerer.answer(batch)
        found = writers.packed(found) if isinstance(found, Tensor) else found
        assert len(found) == len(readable), f"{len(found)} answers for {len(readable)} samples"
        for number, answer in zip(readable, found):
            rows[number] = {**_beside(rows[number], list(answer)), **answer}
    return rows


def _rounds(
    inputs: Inputs, answerer: Answerer, device: torch.device, first: int = 0, workers: int = 0, gather: Any = _alone
) -> Iterator[list[Row]]:
    """The rows from number `first` on, a batch of each rank at a time. A batch is the same at any world size."""
    size = answerer.batch_size
    starts = range(first, len(inputs), size)
    mine = (range(start, min(start + size, len(inputs))) for start in starts[rank() :: world_size()])
    with loader.prefetch(_Preparer(inputs, answerer.read, answerer.collate), mine, workers, device) as prepared:
        for _ in range(math.ceil(len(starts) / world_size())):
            rows, batch = next(prepared, ([], None))  # the last round may have no batch for this rank
            yield gather(_answered(rows, batch, answerer))


def rows(inputs: Inputs, answerer: Answerer, device: torch.device) -> list[Row]:
    """All rows, in memory. For one process."""
    return [row for some in _rounds(inputs, answerer, device) for row in some]


# ---------------------------------------------------------------------------------------------------------------------
# The commands


def open_inputs(cfg: AnyConfig, wanted: Wanted, on_rank_0: Any) -> sources.Source:
    """Call this before the model is built, so that a wrong --inputs or --output is told at once."""
    if not cfg.inputs:
        raise UserError(f"--mode {cfg.mode} needs --inputs: a file or a folder")
    if cfg.output:
        with blame("output"):
            on_rank_0(lambda: outputs.require_possible(cfg.output, has_embeddings=cfg.mode == "embed"))
    return sources.open_inputs(cfg, wanted, on_rank_0)


def predict(
    cfg: AnyConfig, inputs: Inputs, answerer: Answerer, device: torch.device, gather: Any, on_rank_0: Any
) -> None:
    """Write --output, or go on with it."""
    _write_output(cfg, inputs, answerer, device, gather, on_rank_0, has_embeddings=False)


def embed(
    cfg: AnyConfig, inputs: Inputs, answerer: Answerer, device: torch.device, gather: Any, on_rank_0: Any
) -> None:
    """Like `predict`, for an answerer that gives vectors."""
    _write_output(cfg, inputs, answerer, device, gather, on_rank_0, has_embeddings=True)


def _write_output(
    cfg: AnyConfig,
    inputs: Inputs,
    answerer: Answerer,
    device: torch.device,
    gather: Any,
    on_rank_0: Any,
    has_embeddings: bool,
) -> None:
    command = on_rank_0(lambda: _identity(cfg, inputs, answerer))
    with blame("output"):
        url = on_rank_0(lambda: _chosen_url(cfg, command, has_embeddings))
    output = Output(url, command, has_embeddings)
    if on_rank_0(output.is_done):
        on_rank_0(output.discard)  # what a kill at the very end has left
        effects.note_used(type(cfg), *vars(cfg))  # they had their effect then
        say(f"{url} is already done; delete it to have it made again")
        return
    _fill(output, inputs, answerer, device, cfg.workers, gather, on_rank_0)
    say(f"wrote {len(inputs):,} rows to {' and '.join(output.targets)}")


def _identity(cfg: AnyConfig, inputs: Inputs, answerer: Answerer) -> dict[str, Any]:
    """All that decides the rows, by names that a message can use. Weights and data count by content, not by path."""
    config: type = type(cfg)
    ignored = {*fields.named(config, "per_start", "source", "pretrained"), "workers", "preset", "image_root"}
    ignored.update(name for name, flag in fields.describe(config).items() if flag.kind.alias == "BatchSize")
    return {
        "weights": str(weights.fingerprint(answerer.model.state_dict().values())),
        "inputs": [str(inputs.fingerprint()), answerer.also],
        "code": metrics.hash_of_script(config.__module__),
        "--precision": cfg.precision,
        **{f"--{name}": value for name, value in fields.as_json(cfg).items() if name not in ignored},
    }


def _chosen_url(cfg: AnyConfig, command: dict[str, Any], has_embeddings: bool) -> str:
    """--output, if this command may write it. Without one, the first of x.jsonl, x-2.jsonl, ... that it may write."""
    if cfg.output:
        objection = Output(cfg.output, command, has_embeddings).objection()
        if objection:
            raise UserError(objection)
        return cfg.output
    name, suffix = ("embeddings", "safetensors") if has_embeddings else ("predictions", "jsonl")
    if not cfg.out_dir.startswith(flags.NO_FOLDER):
        name = files.join(cfg.out_dir, name)
    urls = itertools.chain([f"{name}.{suffix}"], (f"{name}-{number}.{suffix}" for number in itertools.count(2)))
    return next(url for url in urls if not Output(url, command, has_embeddings).objection())


def _fill(
    output: Output, inputs: Inputs, answerer: Answerer, device: torch.device, workers: int, gather: Any, on_rank_0: Any
) -> None:
    first = on_rank_0(output.begin)
    if first:
        say(f"going on after {first:,} of {len(inputs):,} inputs, whose rows are in {output.folder}")
    rounds = _rounds(inputs, answerer, device, first, workers, gather)
    with closing(_Progress(first, len(inputs))) as progress, closing(rounds):  # type: ignore[type-var]
        for some in rounds:
            on_rank_0(lambda some=some: output.add(some))
            progress.add(len(some))
    on_rank_0(lambda: _finish(output))


def _finish(output: Output) -> None:
    output.save()
    errors = (row["error"] for row in output.rows() if "error" in row)
    first_error = next(errors, None)
    failed = 0 if first_error is None else 1 + sum(1 for _ in errors)
    if failed == output.count:  # a wrong flag is the likely cause, and its remedy must not find a file in its way
        output.discard()
        raise UserError(f"--inputs: none of the {failed:,} inputs can be used; the first is {first_error}")
    output.finish()
    if failed:
        say(f"warning: {failed:,} of {output.count:,} inputs have an `error` for an answer, such as {first_error}")


class _Progress:
    """A bar on a terminal, and a line now and then in a log file."""

    def __init__(self, done: int, total: int) -> None:
        from tqdm import tqdm

        self.bar = tqdm(total=total, initial=done, disable=not has_terminal(), dynamic_ncols=True, unit="input")
        self.first = self.done = done
        self.total = total
        self.began_at = self.said_at = time.monotonic()

    def add(self, count: int) -> None:
        self.bar.update(count)
        self.done += count
        now = time.monotonic()
        if self.bar.disable and now > self.said_at + SECONDS_BETWEEN_LINES:
            self.said_at = now
            speed = (self.done - self.first) / (now - self.began_at)
            minutes = (self.total - self.done) / speed / 60
            say(f"{self.done:,} of {self.total:,} inputs  {speed:.1f} a second  {minutes:.0f} min left")

    def close(self) -> None:
        self.bar.close()


# ---------------------------------------------------------------------------------------------------------------------
# Embeddings in memory


class Embeddings(NamedTuple):
    vectors: Tensor  # (N, D) on the CPU; zeros for an input that cannot be read
    rows: list[Row]  # each input's own columns, and its `error` if it has one


def embeddings(
    cfg: AnyConfig,
    inputs: Inputs,
    embedder: Answerer,
    device: torch.device,
    gather: Any = _alone,
    on_rank_0: Any = _here,
) -> Embeddings:
    """On every rank. Those of a file or a folder stay in the cache, so a second search of it embeds nothing."""
    if isinstance(inputs, Listed):
        return _unpacked([row for some in _rounds(inputs, embedder, device, gather=gather) for row in some])
    command = on_rank_0(lambda: _identity(cfg, inputs, embedder))
    url = str(files.cache_dir() / "embeddings-1" / f"{short_hash(json.dumps(command).encode())}.safetensors")
    output = Output(url, command, has_embeddings=True)

    def is_kept() -> bool:
        if output.objection():  # it is damaged
            for target in output.targets:
                files.remove(target)
        return output.is_done()

    if on_rank_0(is_kept):
        say(f"the embeddings of these {len(inputs):,} inputs are taken from the cache")
    else:
        _fill(output, inputs, embedder, device, cfg.workers, gather, on_rank_0)

    def read() -> Embeddings:
        lines = files.read_bytes(writers.list_beside(url)).splitlines()
        return Embeddings(weights.read(url)["embeddings"], list(map(json.loads, lines)))

    return on_rank_0(read)


def _unpacked(packed: list[Row]) -> Embeddings:
    contents = list(map(writers.vector_bytes, packed))
    row_bytes = max(map(len, contents), default=0)
    values = bytearray().join(content or bytes(row_bytes) for content in contents)
    vectors = torch.frombuffer(values, dtype=torch.float32) if values else torch.zeros(0)
    return Embeddings(vectors.reshape(len(packed), row_bytes // 4), list(map(writers.without_vector, packed)))
