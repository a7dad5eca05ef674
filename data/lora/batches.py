"""The LoRA recipe's token rows: tokenized once into the cache, and packed into batches from there."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import sys
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batching import sources, turns
from ..batching.order import Order, Tally
from ..batching.packing import Runs, join
from ..console import say, track
from ..errors import UserError, blame
from ..formats import columns, conversations, delimited, files, notes, plain, tables
from ..formats.conversations import Turn
from ..formats.records import Record
from ..run.fields import AnyConfig
from . import encoders, families
from .encoders import Encoder, encoder_for
from .samples import Chat, Pair, Source, checked, is_ids, kind_of

FILES = ("tokens", "targets", "index")  # of a Table
TRIAL_TOKENS = 128  # of each row in the check of a Decoder's precision
GROUPS = 4  # of rows in a batch, at most
LEAST_FILLING = 0.75  # a row that is shorter than this share of its group's longest begins the next group


class Side(NamedTuple):
    """The rows to train on, or those held out, as the shared reader has dealt them."""

    source: Source
    records: sources.Source

    @property
    def url(self) -> str:
        return self.source.url

    def pairs(self) -> Iterator[Pair]:
        pairs = (pair for record in self.records for pair in self.source.pairs_in(record.row, record.where))
        return checked(pairs, self.url)


class Table:
    """A file's rows as token ids, mapped from the cache, so that memory does not grow with the data.

    `tokens` is all rows end to end, and `targets` says which of them are learnt. `index` has each row's start, context
    length, length and line (or entry) number.
    """

    def __init__(self, source: Source | Side, encoder: Encoder) -> None:
        self.url = source.url
        self.folder = files.cache_dir() / "tokens-4" / _cache_key(source, encoder)
        if not files.is_whole(self.folder):
            with files.create_folder(self.folder) as draft:
                _tokenize(source, encoder, draft)
        about = json.loads((self.folder / "about.json").read_text())
        self.count = about["rows"]
        self.largest_id = about["largest_id"]
        self.fingerprint = f"{self.count} rows ({about['sha256'][:12]})"  # of the ids, so the file's form may change
        self.kind = about["kind"]  # for --data_kind
        self.places = about["places"]  # for each run of rows from one file: its first row, and `file, line` or the like
        for where, remark in about["notes"]:  # a start that finds the cache says what the first one said
            notes.add(where, remark)

    @functools.cached_property
    def _maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        index = np.memmap(self.folder / "index", "<i8", "r").reshape(-1, 4)
        return np.memmap(self.folder / "tokens", "<i4", "r"), np.memmap(self.folder / "targets", bool, "r"), index

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_maps"}  # a worker maps the files itself

    def row(self, number: int) -> tuple[np.ndarray, int, str]:
        """(ids, how many of them come before the first target, where the row came from)."""
        tokens, _, index = self._maps
        start, context, length, line = index[number].tolist()
        _, place = self.places[bisect(self.places, [number + 1]) - 1]
        return np.array(tokens[start : start + length], np.int64), context, f"{place} {line}"

    def is_target(self, number: int) -> np.ndarray:
        """For each of a row's ids."""
        _, targets, index = self._maps
        start, _, length, _ = index[number].tolist()
        return np.array(targets[start : start + length])


def _cache_key(rows: Source | Side, encoder: Encoder) -> str:
    """Of the content, the tokenizer, and the code between them, so that no edit is outlived by the cache."""
    source = rows.source if isinstance(rows, Side) else rows
    first_rows = list(itertools.islice(rows.pairs(), 16))  # these show code that is patched from elsewhere
    first_ids = [row for _, row in _rows_of(first_rows, encoder)]
    digest = hashlib.sha256(ascii([source, first_ids, encoder.describe()]).encode())
    if isinstance(rows, Side):  # an index is named after its content
        digest.update(rows.records.index.folder.name.encode() + rows.records.numbers.tobytes())
    classes = [Source, Table, Encoder, type(source), type(encoder)]  # a script may have subclasses
    modules = [
        plain,
        delimited,
        columns,
        tables,
        conversations,
        turns,
        *(sys.modules.get(cls.__module__) for cls in classes),
    ]
    code = filter(None, (getattr(module, "__file__", None) for module in modules))  # a notebook has no file
    content = [] if isinstance(rows, Side) else tables.parts(source.url)
    for url in [*filter(files.exists, dict.fromkeys(code)), *content]:
        with files.open_binary(url) as file:
            for chunk in iter(functools.partial(file.read, 1 << 20), b""):
                digest.update(chunk)
        digest.update(digest.digest())  # marks the end of a file
    return digest.hexdigest()[:32]


def _rows_of(pairs: Iterable[Pair], encoder: Encoder) -> Iterator[tuple[Pair, encoders.Row]]:
    for chunk in encoders.chunks(pairs):
        yield from zip(chunk, encoder.rows(chunk))


def _tokenize(source: Source | Side, encoder: Encoder, folder: Path) -> None:
    digest = hashlib.sha256()
    places: list[tuple[int, str]] = []
    kinds = set()
    said_before: dict[str, list[str]] = {}  # by the shared reader, which repeats its own remarks
    count = start = largest = altered = 0
    first_altered = ""
    with ExitStack() as stack:
        tokens, targets, index = (stack.enter_context(open(folder / name, "wb")) for name in FILES)
        pairs = track(_noting(source.pairs(), said_before), f"tokenizing {source.url}")
        for pair, row in _rows_of(pairs, encoder):
            ids = np.array(row.ids, "<i4")
            is_target = np.array(row.is_target, bool)
            context = [*row.is_target, True].index(True)
            place, _, line = pair.where.rpartition(" ")
            entry = np.array([start, context, len(ids), int(line) if line.isdigit() else 0], "<i8")
            tokens.write(ids.tobytes())
            targets.write(is_target.tobytes())
            index.write(entry.tobytes())
            digest.update(entry[:3].tobytes() + ids.tobytes())
            if not is_target[context:].all():  # or else the entry has said it
                digest.update(is_target.tobytes())
            if not places or places[-1][1] != place:
                places.append((count, place))
            if row.altered:
                altered += 1
                first_altered = first_altered or pair.where
            kinds.add(kind_of(pair))
            count += 1
            start += len(ids)
            largest = max(largest, int(ids.max()))
    if altered:
        remark = (
            f"the chat template leaves out text of {altered} of {count} rows, such as {first_altered.split(', ')[-1]}"
        )
        notes.add(first_altered, f"{remark}; --chat_template plain keeps all")
    about = {
        "rows": count,
        "places": places,
        "kind": kinds.pop() if len(kinds) == 1 else "pairs",
        "largest_id": largest,
        "sha256": digest.hexdigest(),
        "notes": [[url, note] for url, old in said_before.items() for note in notes.on(url) if note not in old],
    }
    (folder / "about.json").write_text(json.dumps(about))


def _noting(pairs: Iterable[Pair], said_before: dict[str, list[str]]) -> Iterator[Pair]:
    """Fills in, for each file, the remarks that had been made on it when its first pair came."""
    for pair in pairs:
        url = notes.file_of(pair.where)
        if url not in said_before:
            said_before[url] = list(notes.on(url))
        yield pair


class Batch(NamedTuple):
    ids: Tensor  # (N,) all rows end to end
    positions: Tensor  # (N,)
    rows: Any  # Runs; or, if they are grouped, a list with those of each group
    predictors: Tensor  # (M,) the tokens whose next token is asked for
    targets: Tensor  # (M,)


def for_loss(rows: Sequence[tuple[np.ndarray, Any]], seq_len: int, objective: str, grouped: bool = False) -> Batch:
    """Rows of ids with their context's length, or with a mask of their targets, cut to seq_len.

    "clm" scores the targets, "jlm" every token. If `grouped`, attention pads a row only to others of about its length.
    """
    kept = []
    for ids, targets in rows:
        asked = np.flatnonzero(_target_mask(len(ids), targets, objective)[1:seq_len])
        if len(asked):
            kept.append((ids[:seq_len], asked))
    if not kept:  # every rank must run the model, if only on a row without a target
        kept.append((np.zeros(2, np.int64), np.zeros(0, np.int64)))
    if grouped:
        kept.sort(key=lambda row: -len(row[0]))
    lengths = [len(ids) - 1 for ids, _ in kept]  # the last token predicts nothing
    starts = np.cumsum([0, *lengths])
    return Batch(
        ids=join([ids[:-1] for ids, _ in kept]),
        positions=join([np.arange(length) for length in lengths]),
        rows=_groups(lengths) if grouped else Runs.of(lengths),
        predictors=join([start + asked for start, (_, asked) in zip(starts, kept)]),
        targets=join([ids[asked + 1] for ids, asked in kept]),
    )


def _target_mask(length: int, targets: int | np.ndarray, objective: str) -> np.ndarray:
    if objective == "jlm":
        return np.arange(length) >= 1
    return targets if isinstance(targets, np.ndarray) else np.arange(length) >= targets


def _groups(lengths: list[int]) -> list[Runs]:
    """Of rows that come longest first."""
    groups: list[list[int]] = []
    for length in lengths:
        if not groups or (length < LEAST_FILLING * groups[-1][0] and len(groups) < GROUPS):
            groups.append([])
        groups[-1].append(length)
    firsts = itertools.accumulate(map(sum, groups), initial=0)
    return [Runs.of(group, first) for group, first in zip(groups, firsts)]


def for_prompts(prompts: Sequence[Sequence[int]]) -> Batch:
    """Asks for the token after each prompt."""
    rows = [(np.array([*ids, 0]), len(ids)) for ids in prompts]  # with a dummy as the one target
    return for_loss(rows, 1 + max(map(len, prompts)), "clm")


def made_up(rows: int, length: int, vocab_size: int, objective: str = "clm") -> Batch:
    """Rows of random tokens, the first half of each being its context."""
    ids = np.random.RandomState(0).randint(vocab_size, size=(rows, length))
    return for_loss([(row, max(1, length // 2)) for row in ids], length, objective)


@dataclass
class BatchBuilder:
    """What the loader's workers run: positions in a table's order in, a batch out."""

    table: Table
    order: Order
    seq_len: int
    objective: str
    grouped: bool = False
    compiled: bool = False  # each way of grouping would be compiled anew

    def __call__(self, positions: Iterable[int]) -> tuple[Batch, Tally]:
        rows = []
        tally = Tally()
        for position in positions:
            _, number = self.order.locate(position)
            ids, _, where = self.table.row(number)
            rows.append((ids, self.table.is_target(number)))
            tally.counts["samples"] += 1
            if len(ids) > self.seq_len:
                tally.counts["cut_rows"] += 1
                tally.cut = tally.cut or where
        return for_loss(rows, self.seq_len, self.objective, self.grouped and not self.compiled), tally

    def first_rows(self) -> Batch:
        """For the check of precision, which runs in fp32 and recomputes nothing. So a large model gets short rows."""
        if not self.grouped:
            batch, _ = self(range(4))
            return batch
        rows = []
        for _, number in map(self.order.locate, range(4)):
            ids, context, _ = self.table.row(number)
            start = max(0, context - TRIAL_TOKENS // 2)
            rows.append((ids[start:], self.table.is_target(number)[start:]))
        return for_loss(rows, min(self.seq_len, TRIAL_TOKENS), self.objective, self.grouped)


def builder(cfg: AnyConfig, vocab_size: int, table: Table, training: bool) -> BatchBuilder:
    if table.largest_id >= vocab_size:
        raise UserError(f"{table.url} has the token id {table.largest_id}, which {cfg.model_card} does not know")
    order = Order([table.count], cfg.seed if training else 0)
    objective = cfg.obj if training else "clm"
    return BatchBuilder(table, order, cfg.seq_len, objective, grouped=not families.is_gpt2(cfg), compiled=cfg.compile)


def source_for(cfg: AnyConfig, flag: str) -> Source:
    use = {"train_data": "training", "inputs": "inputs"}.get(flag, "held out")
    named = (cfg.context_column, cfg.completion_column)
    return Source(getattr(cfg, flag), *named, cfg.tokenize_e2e, use, whole_chats=not encoders.takes_pairs(cfg))


def open_table(cfg: AnyConfig, flag: str, encoder: Encoder) -> Table | None:
    with blame(flag):
        return Table(source_for(cfg, flag), encoder) if getattr(cfg, flag) else None


class Data(NamedTuple):
    training: Table
    held_out: Table | None

    def builders(self, cfg: AnyConfig, vocab_size: int) -> tuple[BatchBuilder, BatchBuilder | None]:
        training = builder(cfg, vocab_size, self.training, training=True)
        held_out = builder(cfg, vocab_size, self.held_out, training=False) if self.held_out else None
        return training, held_out

    def judge(self, cfg: AnyConfig) -> list[Any] | None:
        """What the held-out loss depends on, besides the weights."""
        return [self.held_out.fingerprint, loss_rows(cfg)] if self.held_out else None


def loss_rows(cfg: AnyConfig) -> int:
    """How many held-out rows the loss is taken on; 0 for all."""
    return cfg.eval_samples if cfg.loss_samples is None else cfg.loss_samples


def _here(work: Callable[[], Any]) -> Any:
    return work()


def _val_flag(cfg: AnyConfig) -> str:
    """--valid_data is the original's name for --val_data."""
    return "valid_data" if cfg.valid_data and not cfg.val_data else "val_data"


def open_sides(cfg: AnyConfig, training: bool, on_rank_0: Any = _here) -> tuple[Side | None, Side | None, str]:
    """The rows to train on, those held out, and what to say of them."""
    train_source = source_for(cfg, "train_data")
    val_source = source_for(cfg, _val_flag(cfg))
    wanted = val_source.wanted()  # of either side. `Side.pairs` insists on the columns that are named for training
    try:
        data = sources.open_data(cfg, wanted, on_rank_0, training, val_data=val_source.url)
    except UserError as error:
        raise UserError(str(error).replace("--val_data:", f"--{_val_flag(cfg)}:", 1)) from None
    train = Side(train_source, data.train) if data.train else None
    val = Side(val_source if val_source.url else train_source, data.val) if data.val else None
    return train, val, data.summary()


def held_out_rows(cfg: AnyConfig) -> Side | None:
    return open_sides(cfg, training=False)[1]


def open_data(cfg: AnyConfig, on_rank_0: Any = _here) -> Data:
    """Says what it has read, and fills in --data_kind."""
    encoder = encoder_for(cfg)
    train, val, summary = open_sides(cfg, True, on_rank_0)
    assert train
    say(summary)
    with blame("train_data"):
        training = Table(train, encoder)
    with blame(_val_flag(cfg) if val and val.source.use != "training" else "train_data"):
        held_out = Table(val, encoder) if val else None
    if cfg.data_kind == "auto":
        cfg.data_kind = training.kind
    say(example(training, encoder, cfg))
    return Data(training, held_out)


def open_held_out(cfg: AnyConfig, on_rank_0: Any = _here) -> Table | None:
    """For --mode eval."""
    _, val, summary = open_sides(cfg, False, on_rank_0)
    if not val:
        return None
    say(summary)
    with blame(_val_flag(cfg)):
        return Table(val, encoder_for(cfg))


def example(table: Table, encoder: Encoder, cfg: AnyConfig) -> str:
    """The first row as the model gets it."""
    ids, _, where = table.row(0)
    kept = ids[: cfg.seq_len].tolist()
    mask = _target_mask(len(ids), table.is_target(0), cfg.obj)
    shown = []
    for is_target, run in itertools.groupby(zip(kept, mask), lambda token: token[1]):
        part = [number for number, _ in run]
        text = str(part)
        with suppress(UserError):  # a model that only reads token ids
            text = encoder.tokenizer.decode(part, clean_up_tokenization_spaces=False)
        text = repr(text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}")[1:-1]
        shown.append(f"[[{text}]]" if is_target else text)
    more = " ..." if len(shown) > 6 else ""
    return f"an example of {len(kept)} tokens ({where}), with its targets in [[ ]]:\n  {''.join(shown[:6])}{more}"


@dataclass
class PromptReader:
    """What the loader's workers run in --mode predict: an input in, its ids out."""

    source: Source
    encoder: Encoder
    data_kind: str
    vocab_size: int

    def __call__(self, record: Record) -> list[int]:
        context = self.source.prompt_in(record.row, record.where)
        if not (str(context).strip() if isinstance(context, (str, Chat)) else is_ids(context) and context):
            raise UserError(f"{record.where}: the prompt must be some text, or a list of token ids")
        ids = self.encoder.prompt(context, self.data_kind, record.where)
        if max(ids) >= self.vocab_size:
            raise UserError(f"{record.where}: the model does not know the token id {max(ids)}")
        return ids


def typed_prompt(history: Sequence[Turn], encoder: Encoder, cfg: AnyConfig) -> list[int]:
    """For --mode sample: the ids of a chat so far, after --system."""
    source = source_for(cfg, "inputs")
    if len(history) == 1 and not cfg.system:  # like a context in any file
        context = source.prompt_in({"context": history[0].text}, "--prompt")
    else:
        context = source.context_of([Turn.of("system", cfg.system), *history] if cfg.system else history)
    return encoder.prompt(context, cfg.data_kind, "--prompt")


def prompt_ids(cfg: AnyConfig, encoder: Encoder) -> list[int]:
    """For --mode sample: --prompt, or else the first held-out context."""
    held_out = None if cfg.prompt else held_out_rows(cfg)
    if not (cfg.prompt or held_out):
        raise UserError("--mode sample needs --prompt, or for a chat one process with a terminal")
    if held_out:
        where, context, *_ = next(held_out.pairs())
        ids = encoder.prompt(context, cfg.data_kind, where)
    else:
        where, ids = "--prompt", typed_prompt([Turn.of("user", cfg.prompt)], encoder, cfg)
    count_cut_prompts([where], [ids], cfg)
    return ids


def count_cut_prompts(places: Sequence[str], prompts: Sequence[list[int]], cfg: AnyConfig) -> int:
    """Warns of those that the beam search cannot take whole."""
    room = cfg.seq_len - cfg.eval_len
    cut = [where for where, ids in zip(places, prompts) if len(ids) > room]
    if cut:
        say(
            f"warning: {len(cut)} of {len(prompts)} prompts are cut to their last {room} tokens, such as {cut[0]}; "
            "raise --seq_len or lower --eval_len"
        )
    return len(cut)
