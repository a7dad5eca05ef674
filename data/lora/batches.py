"""The LoRA recipe's token rows: tokenized once into the cache, and packed into batches from there."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batching.order import Order, Tally
from ..batching.packing import Runs, join
from ..errors import UserError, blame
from ..formats import files, weights
from .samples import Pair, Source


class Encoder:
    """GPT-2's tokenizer, loaded on first use: files of token ids need none."""

    def __init__(self, model: str, offline: bool = False) -> None:
        self.model, self.offline = model, offline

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

    def _ended(self, texts: list[str]) -> list[list[int]]:
        clean = [text.encode(errors="replace").decode() for text in texts]  # JSON can hold half a surrogate pair
        rows = self.tokenizer(clean, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [[*ids, self.tokenizer.eos_token_id] for ids in rows]

    def encode(self, pairs: Sequence[Pair]) -> list[tuple[list[int], list[int]]]:
        """context + <|endoftext|> and " " + completion + <|endoftext|>. Special tokens in the text stay text."""
        texts = [text for p in pairs if isinstance(p.context, str) for text in (p.context, " " + p.completion)]
        ids = iter(self._ended(texts) if texts else [])
        return [(next(ids), next(ids)) if isinstance(p.context, str) else (p.context, p.completion) for p in pairs]

    def decode(self, ids: Sequence[int]) -> str:
        """Up to the first <|endoftext|>."""
        kept = list(itertools.takewhile(lambda i: i != self.tokenizer.eos_token_id, ids))
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


class Table:
    """A file's rows as token ids, mapped from the cache, so that memory does not grow with the data.

    `tokens` is all rows end to end; `index` has each row's start, context length, length and line (or entry) number.
    """

    def __init__(self, source: Source, encoder: Encoder) -> None:
        self.url, digest = source.url, hashlib.sha256(repr(source[1:]).encode())
        with files.open_binary(source.url) as file:
            for chunk in iter(lambda: file.read(1 << 20), b""):
                digest.update(chunk)
        first = next(source.pairs())
        if isinstance(first.context, str):
            digest.update(encoder.tokenizer.backend_tokenizer.model.__getstate__())
        self.unit = first.where.split()[-2]  # "line" or "entry"
        self.folder = files.cache_dir() / "tokens-1" / digest.hexdigest()[:32]
        if not self.folder.exists():
            with files.create_folder(self.folder) as draft:
                _tokenize(source, encoder, draft)
        about = json.loads((self.folder / "about.json").read_text())
        self.count, self.largest_id = about["rows"], about["largest_id"]
        self.fingerprint = f"{self.count} rows ({about['sha256'][:12]})"  # of the ids, so the file's form may change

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
        return np.array(tokens[start : start + length], np.int64), context, f"{self.url}, {self.unit} {line}"


def _tokenize(source: Source, encoder: Encoder, folder: Path) -> None:
    pairs, digest, count, start, largest = source.pairs(), hashlib.sha256(), 0, 0, 0
    with open(folder / "tokens", "wb") as tokens, open(folder / "index", "wb") as index:
        while chunk := list(itertools.islice(pairs, 2048)):
            for pair, (context, completion) in zip(chunk, encoder.encode(chunk)):
                ids = np.array(context + completion, "<i4")
                entry = np.array([start, len(context), len(ids), int(pair.where.split()[-1])], "<i8")
                tokens.write(ids.tobytes())
                index.write(entry.tobytes())
                digest.update(entry[:3].tobytes() + ids.tobytes())
                count, start, largest = count + 1, start + len(ids), max(largest, int(ids.max()))
    (folder / "about.json").write_text(json.dumps({"rows": count, "largest_id": largest, "sha256": digest.hexdigest()}))


class Batch(NamedTuple):
    ids: Tensor  # (N,) all rows end to end
    positions: Tensor  # (N,)
    rows: Runs
    predictors: Tensor  # (M,) the tokens whose next token is asked for
    targets: Tensor  # (M,)


def for_loss(rows: Sequence[tuple[np.ndarray, int]], seq_len: int, objective: str) -> Batch:
    """Rows of (ids, context length), cut to seq_len. "clm" scores the completion, "jlm" the context too."""
    kept = [(ids[:seq_len], 1 if objective == "jlm" else context) for ids, context in rows]
    kept = [(ids, first) for ids, first in kept if first < len(ids)]  # first: the place of the first target
    kept = kept or [(np.zeros(2, np.int64), 2)]  # every rank must run the model, if only on a row without a target
    lengths = [len(ids) - 1 for ids, _ in kept]  # the last token predicts nothing
    starts = np.cumsum([0, *lengths])
    return Batch(
        ids=join([ids[:-1] for ids, _ in kept]),
        positions=join([np.arange(length) for length in lengths]),
        rows=Runs.of(lengths),
        predictors=join([start + np.arange(first - 1, len(ids) - 1) for start, (ids, first) in zip(starts, kept)]),
        targets=join([ids[first:] for ids, first in kept]),
    )


def for_prompts(prompts: Sequence[Sequence[int]]) -> Batch:
    """Asks for the token after each prompt."""
    return for_loss([(np.array([*ids, 0]), len(ids)) for ids in prompts], 1 + max(map(len, prompts)), "clm")


@dataclass
class BatchBuilder:
    """What the loader's workers run: positions in a table's order in, a batch out."""

    table: Table
    order: Order
    seq_len: int
    objective: str

    def __call__(self, positions: Iterable[int]) -> tuple[Batch, Tally]:
        rows, tally = [self.table.row(self.order.locate(position)[1]) for position in positions], Tally()
        cut = [where for ids, _, where in rows if len(ids) > self.seq_len]
        tally.counts.update(samples=len(rows), cut_rows=len(cut))
        tally.cut = cut[0] if cut else ""
        return for_loss([row[:2] for row in rows], self.seq_len, self.objective), tally
