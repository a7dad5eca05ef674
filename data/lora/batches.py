"""The LoRA recipe's token rows: tokenized once into the cache, and packed into batches from there."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import sys
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batching import sources
from ..batching.order import Order, Tally
from ..batching.packing import Runs, join
from ..console import say, track
from ..errors import UserError, blame
from ..formats import columns, conversations, delimited, files, notes, plain, tables, weights
from ..formats.records import Record
from ..run.fields import AnyConfig
from . import original
from .samples import Pair, Source, checked, is_ids, kind_of

MAX_TEXT = 1 << 20  # characters of one text that are tokenized, and of a chunk of texts; each takes about 100 bytes


class Encoder:
    """GPT-2's tokenizer, loaded on first use: files of token ids need none."""

    def __init__(self, model: str, offline: bool = False) -> None:
        self.model = model
        self.offline = offline

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with blame("model_card"), weights.loading(self.model):
            tokenizer = AutoTokenizer.from_pretrained(
                self.model, local_files_only=self.offline, trust_remote_code=False
            )
        if len(tokenizer) < 256:
            raise UserError(f"--model_card: {self.model} has no tokenizer files; add them, or give token ids")
        return tokenizer

    @property
    def end(self) -> int:
        """The token after a context, and after a completion."""
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"--model_card: the tokenizer of {self.model} has no end token; set its eos_token")
        return self.tokenizer.eos_token_id

    def end_token(self, stated: int) -> int:
        """What ends a text in training, and so must in generation. The one `stated` in config.json may differ."""
        try:
            return self.end
        except UserError:  # a model that only reads token ids
            return stated

    def describe(self) -> str:
        """All that decides the tokens of a text: the normaliser, the vocabulary, added tokens and the end token."""
        with suppress(UserError):  # a model that only reads token ids
            backend = getattr(self.tokenizer, "backend_tokenizer", None)
            return f"{self.end} {backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())}"
        return ""

    def _ended(self, texts: list[str]) -> list[list[int]]:
        end = self.end
        clean = [_shortened(text).encode(errors="replace").decode() for text in texts]  # JSON can hold half a surrogate
        rows = self.tokenizer(clean, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [[*ids, end] for ids in rows]

    def encode(self, pairs: Sequence[Pair]) -> list[tuple[list[int], list[int]]]:
        """context + <|endoftext|> and " " + completion + <|endoftext|>. Special tokens in the text stay text."""
        encoded = [(pair.context, pair.completion) for pair in pairs]  # some may be token ids already
        as_text = [number for number, pair in enumerate(pairs) if isinstance(pair.context, str)]
        if as_text:
            contexts = self._ended([pairs[number].context for number in as_text])
            completions = self._ended([" " + pairs[number].completion for number in as_text])
            for number, context, completion in zip(as_text, contexts, completions):
                encoded[number] = context, completion
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        """Up to the first <|endoftext|>."""
        kept = list(itertools.takewhile(lambda i: i != self.tokenizer.eos_token_id, ids))
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


def _shortened(text: str) -> str:
    """Without the middle of a huge text, which no model sees: training keeps a row's start, and generation its end."""
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT // 2] + text[-MAX_TEXT // 2 :]


def _chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    chunk: list[Pair] = []
    size = 0
    for pair in pairs:
        chunk.append(pair)
        size += len(pair.context) + len(pair.completion)
        if size >= MAX_TEXT or len(chunk) == 2048:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encoded(pairs: Iterable[Pair], encoder: Encoder) -> Iterator[tuple[Pair, list[int], list[int]]]:
    """Each pair with the ids of its context and its completion, in bounded memory."""
    for chunk in _chunks(pairs):
        for pair, (context, completion) in zip(chunk, encoder.encode(chunk)):
            yield pair, context, completion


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

    `tokens` is all rows end to end; `index` has each row's start, context length, length and line (or entry) number.
    """

    def __init__(self, source: Source | Side, encoder: Encoder) -> None:
        self.url = source.url
        self.folder = files.cache_dir() / "tokens-3" / _cache_key(source, encoder)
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
    def _maps(self) -> tuple[np.ndarray, np.ndarray]:
        index = np.memmap(self.folder / "index", "<i8", "r").reshape(-1, 4)
        return np.memmap(self.folder / "tokens", "<i4", "r"), index

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_maps"}  # a worker maps the files itself

    def row(self, number: int) -> tuple[np.ndarray, int, str]:
        """(ids, how many of them are context, where the row came from)."""
        tokens, index = self._maps
        start, context, length, line = index[number].tolist()
        _, place = self.places[bisect(self.places, [number + 1]) - 1]
        return np.array(tokens[start : start + length], np.int64), context, f"{place} {line}"


def _cache_key(rows: Source | Side, encoder: Encoder) -> str:
    """Of the content, the tokenizer, and the code between them, so that no edit is outlived by the cache."""
    source = rows.source if isinstance(rows, Side) else rows
    first_rows = list(itertools.islice(rows.pairs(), 16))  # these show code that is patched from elsewhere
    first_ids = [ids for _, *ids in encoded(first_rows, encoder)]
    digest = hashlib.sha256(ascii([source, first_ids, encoder.describe()]).encode())
    if isinstance(rows, Side):  # an index is named after its content
        digest.update(rows.records.index.folder.name.encode() + rows.records.numbers.tobytes())
    classes = [Source, Encoder, type(source), type(encoder)]  # a script may have subclasses
    modules = [plain, delimited, columns, tables, conversations, *(sys.modules.get(cls.__module__) for cls in classes)]
    code = filter(None, (getattr(module, "__file__", None) for module in modules))  # a notebook has no file
    content = [] if isinstance(rows, Side) else tables.parts(source.url)
    for url in [*filter(files.exists, dict.fromkeys(code)), *content]:
        with files.open_binary(url) as file:
            for chunk in iter(functools.partial(file.read, 1 << 20), b""):
                digest.update(chunk)
        digest.update(digest.digest())  # marks the end of a file
    return digest.hexdigest()[:32]


def _tokenize(source: Source | Side, encoder: Encoder, folder: Path) -> None:
    digest = hashlib.sha256()
    places: list[tuple[int, str]] = []
    kinds = set()
    said_before: dict[str, list[str]] = {}  # by the shared reader, which repeats its own remarks
    count = start = largest = 0
    with open(folder / "tokens", "wb") as tokens, open(folder / "index", "wb") as index:
        pairs = track(_noting(source.pairs(), said_before), f"tokenizing {source.url}")
        for pair, context, completion in encoded(pairs, encoder):
            ids = np.array(context + completion, "<i4")
            place, _, line = pair.where.rpartition(" ")
            entry = np.array([start, len(context), len(ids), int(line) if line.isdigit() else 0], "<i8")
            tokens.write(ids.tobytes())
            index.write(entry.tobytes())
            digest.update(entry[:3].tobytes() + ids.tobytes())
            if not places or places[-1][1] != place:
                places.append((count, place))
            kinds.add(kind_of(pair))
            count += 1
            start += len(ids)
            largest = max(largest, int(ids.max()))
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
    rows: Runs
    predictors: Tensor  # (M,) the tokens whose next token is asked for
    targets: Tensor  # (M,)


def for_loss(rows: Sequence[tuple[np.ndarray, int]], seq_len: int, objective: str) -> Batch:
    """Rows of (ids, context length), cut to seq_len. "clm" scores the completion, "jlm" the context too."""
    kept = []
    for ids, context in rows:
        first_target = 1 if objective == "jlm" else context
        if first_target < min(len(ids), seq_len):
            kept.append((ids[:seq_len], first_target))
    if not kept:  # every rank must run the model, if only on a row without a target
        kept.append((np.zeros(2, np.int64), 2))
    lengths = [len(ids) - 1 for ids, _ in kept]  # the last token predicts nothing
    starts = np.cumsum([0, *lengths])
    predictors = [start + np.arange(first - 1, len(ids) - 1) for start, (ids, first) in zip(starts, kept)]
    return Batch(
        ids=join([ids[:-1] for ids, _ in kept]),
        positions=join([np.arange(length) for length in lengths]),
        rows=Runs.of(lengths),
        predictors=join(predictors),
        targets=join([ids[first:] for ids, first in kept]),
    )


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

    def __call__(self, positions: Iterable[int]) -> tuple[Batch, Tally]:
        rows = []
        tally = Tally()
        for position in positions:
            _, number = self.order.locate(position)
            ids, context, where = self.table.row(number)
            rows.append((ids, context))
            tally.counts["samples"] += 1
            if len(ids) > self.seq_len:
                tally.counts["cut_rows"] += 1
                tally.cut = tally.cut or where
        return for_loss(rows, self.seq_len, self.objective), tally

    def first_rows(self) -> Batch:
        batch, _ = self(range(4))
        return batch


def builder(cfg: AnyConfig, vocab_size: int, table: Table, training: bool) -> BatchBuilder:
    if table.largest_id >= vocab_size:
        raise UserError(f"{table.url} has the token id {table.largest_id}, which {cfg.model_card} does not know")
    order = Order([table.count], cfg.seed if training else 0)
    return BatchBuilder(table, order, cfg.seq_len, cfg.obj if training else "clm")


def encoder_for(cfg: AnyConfig) -> Encoder:
    return Encoder(original.hub_name(cfg.model_card), cfg.offline)


def source_for(cfg: AnyConfig, flag: str) -> Source:
    use = {"train_data": "training", "inputs": "inputs"}.get(flag, "held out")
    return Source(getattr(cfg, flag), cfg.context_column, cfg.completion_column, cfg.tokenize_e2e, use)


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
    ids, context, where = table.row(0)
    first_target = 1 if cfg.obj == "jlm" else context
    kept = ids[: cfg.seq_len].tolist()
    parts = [kept[:first_target], kept[first_target:]]
    shown = list(map(str, parts))
    with suppress(UserError):  # a model that only reads token ids
        shown = [encoder.tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in parts]
    read, learnt = (repr(text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}")[1:-1] for text in shown)
    return f"an example of {len(kept)} tokens ({where}), with its targets in [[ ]]:\n  {read}[[{learnt}]]"


def prompt_of(context: Any, encoder: Encoder, data_kind: str) -> list[int]:
    """The ids that generation starts from. A model of plain text continues the context, and any other answers it."""
    if not isinstance(context, str):
        return context
    if data_kind == "plain":
        ((start, text),) = encoder.encode([Pair("", "", context)])
        return start + text[:-1] if context else start
    ((ids, _),) = encoder.encode([Pair("", context, "")])
    return ids


@dataclass
class PromptReader:
    """What the loader's workers run in --mode predict: an input in, its ids out."""

    source: Source
    encoder: Encoder
    data_kind: str
    vocab_size: int

    def __call__(self, record: Record) -> list[int]:
        context = self.source.prompt_in(record.row, record.where)
        if not (context.strip() if isinstance(context, str) else is_ids(context) and context):
            raise UserError(f"{record.where}: the prompt must be some text, or a list of token ids")
        ids = prompt_of(context, self.encoder, self.data_kind)
        if max(ids) >= self.vocab_size:
            raise UserError(f"{record.where}: the model does not know the token id {max(ids)}")
        return ids


def prompt_ids(cfg: AnyConfig, encoder: Encoder) -> list[int]:
    """For --mode sample: --prompt, or else the first held-out context."""
    held_out = None if cfg.prompt else held_out_rows(cfg)
    if not (cfg.prompt or held_out):
        raise UserError("--mode sample needs --prompt")
    if held_out:
        pair = next(held_out.pairs())
    else:
        pair = Pair("--prompt", source_for(cfg, "inputs").prompt_in({"context": cfg.prompt}, "--prompt"), "")
    context = prompt_of(pair.context, encoder, cfg.data_kind)
    count_cut_prompts([pair], [context], cfg)
    return context


def count_cut_prompts(pairs: Sequence[Pair], prompts: Sequence[list[int]], cfg: AnyConfig) -> int:
    """Warns of those that the beam search cannot take whole."""
    room = cfg.seq_len - cfg.eval_len
    cut = [pair.where for pair, ids in zip(pairs, prompts) if len(ids) > room]
    if cut:
        say(
            f"warning: {len(cut)} of {len(prompts)} prompts are cut to their last {room} tokens, such as {cut[0]}; "
            "raise --seq_len or lower --eval_len"
        )
    return len(cut)
