"""Generated text beside its references: grouping by context, the official scorers' files, and the scores."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from .. import scores
from ..batching.order import subset
from ..batching.turns import MAX_TEXT
from ..console import say
from ..errors import UserError, blame
from ..formats import files, text
from ..run.fields import AnyConfig
from .batches import count_cut_prompts, held_out_rows, source_for
from .encoders import Encoder, encoded
from .samples import RECORD, Chat, Pair


def first_paragraph(content: str) -> str:
    return content.split("<|endoftext|>")[0].split("\n\n")[0].strip()


@dataclass
class References:
    """The rows of a file, grouped in order of first appearance. One text is generated for each group."""

    pairs: list[Pair]
    groups: list[list[int]]  # row numbers
    benchmark: str
    count: int  # references kept for each group, in WebNLG and DART
    tokenize: bool
    lower: bool
    stops: Sequence[int] = ()  # tokens besides the end token that end a generated text

    @staticmethod
    def group(pairs: list[Pair], only: str, ids_file: str, limit: int) -> list[list[int]]:
        """By context, or by the ids in a file of one a row. `only` is "all", or WebNLG's "seen" or "unseen"."""
        keys = [str(pair.context) for pair in pairs]
        if ids_file:
            keys = text.read_text(ids_file).split()
            if len(keys) != len(pairs):
                raise UserError(f"--ref_unique_file: {ids_file} has {len(keys)} ids for {len(pairs)} rows")
        groups: dict[str, list[int]] = {}
        for number, (key, pair) in enumerate(zip(keys, pairs)):
            if only == "all" or pair.seen == (only == "seen"):
                groups.setdefault(key, []).append(number)
        if not groups:
            raise UserError(f'--filter {only} leaves no rows; it needs WebNLG, or rows with a "cate" field')
        ordered = list(groups.values())
        return [ordered[i] for i in sorted(subset(len(ordered), limit))]

    def prompts(self, encoder: Encoder) -> list[list[int]]:
        return [context for _, context, _ in encoded(self.prompt_pairs(), encoder)]

    def prompt_pairs(self) -> list[Pair]:
        return [self.pairs[rows[-1]] for rows in self.groups]

    def is_benchmark(self, encoder: Encoder) -> bool:
        """Whether the rows are E2E's, WebNLG's or DART's kind: a record, described in one paragraph."""
        return self.pairs[0].benchmark != "e2e" or all(
            RECORD.fullmatch(_text(pair.context, encoder)) and "\n\n" not in _text(pair.completion, encoder).strip()
            for pair in self.pairs
        )

    def texts(self, predictions: Sequence[list[int]], encoder: Encoder) -> tuple[list[str], list[list[str]]]:
        """Each group's prediction and references: whole or, as the original scores a benchmark, up to a blank line."""
        truths = [[_text(self.pairs[row].completion, encoder) for row in rows] for rows in self.groups]
        if self.is_benchmark(encoder):
            guesses = [first_paragraph(encoder.decode(ids)) for ids in predictions]
            return guesses, [[first_paragraph(truth) for truth in group] for group in truths]
        return [self._unpadded(ids, encoder).strip() for ids in predictions], truths

    def _unpadded(self, ids: list[int], encoder: Encoder) -> str:
        """A file of predictions has zeros after the stop, and GPT-2's token 0 is `!`."""
        kept = np.trim_zeros(ids, "b")
        content = encoder.decode(kept)
        has_stopped = content.endswith("\n") or any(token in self.stops for token in kept[-1:])
        return content if has_stopped else encoder.decode(ids)

    def write_ids(self, url: str, predictions: Sequence[list[int]], length: int) -> None:
        """The original's output of the beam search: one line for each row, padded with zeros."""
        padded_ids_of = {}
        for rows, ids in zip(self.groups, predictions):
            for row in rows:
                padded_ids_of[row] = ids + [0] * (length - len(ids))
        _write_lines(url, [json.dumps({"id": row, "predict": ids}) for row, ids in sorted(padded_ids_of.items())])

    def read_ids(self, url: str) -> list[list[int]]:
        """From such a file, each group's last prediction."""
        owner = {row: number for number, rows in enumerate(self.groups) for row in rows}
        found: dict[int, list[int]] = {}
        for where, (row, ids) in text.read_columns(url, ["id"], ["predict"]):
            are_ids = isinstance(ids, list) and all(isinstance(token, int) and token >= 0 for token in ids)
            if not (isinstance(row, int) and are_ids):
                raise UserError(f'{where}: expected a row number as "id" and token ids as "predict"')
            if row in owner:
                found[owner[row]] = ids
        missing = [rows[0] for number, rows in enumerate(self.groups) if number not in found]
        if missing:
            raise UserError(f"{url} has no prediction for {self.pairs[missing[0]].where}")
        return [found[number] for number in range(len(self.groups))]

    def _clean(self, content: str) -> str:
        if self.tokenize:
            content = re.sub(r"\W", r" \g<0> ", content)
        if self.lower:
            content = content.lower()
        return " ".join(content.split())  # one line, or the files would shift

    def score(
        self, predictions: Sequence[list[int]], encoder: Encoder, pred_url: str, ref_url: str
    ) -> dict[str, float]:
        """Writes the files that the official scorers read. `bleu_shuffled` pairs each text with another context."""
        guesses, truths = self.texts(predictions, encoder)
        guesses = [self._clean(guess) for guess in guesses]
        truths = [[self._clean(truth) for truth in group] for group in truths]
        if self.benchmark == "e2e":
            _write_lines(pred_url, guesses)
            _write_lines(ref_url, [line for group in truths for line in [*filter(None, group), ""]])
            style = "e2e"
            others = {
                "nist": scores.nist(guesses, truths),
                "rouge_l": scores.rouge_l(guesses, truths),
                "cider": fmean(scores.cider(guesses, truths)),
            }
        else:
            truths = [(group + group[:1] * self.count)[: self.count] for group in truths]  # filled with the first
            for i in range(self.count):
                _write_lines(files.join(ref_url, f"reference{i}"), [group[i] for group in truths], end="")
            _write_lines(pred_url, guesses, end="")  # WebNLG's scorer takes a final line feed for one more segment
            style = "moses"
            others = {"ter": scores.ter(guesses, truths)}
        half = len(guesses) // 2  # neighbouring contexts are alike, so shift far
        shuffled = scores.bleu(guesses[half:] + guesses[:half], truths, style)
        return {"bleu": scores.bleu(guesses, truths, style), "bleu_shuffled": shuffled, **others}


def _text(content: Any, encoder: Encoder) -> str:
    return str(content) if isinstance(content, (str, Chat)) else encoder.decode(content)


def open_references(cfg: AnyConfig) -> References | None:
    if not cfg.generate:
        return None
    source = source_for(cfg, "input_file") if cfg.input_file else held_out_rows(cfg)
    if source is None:
        return None
    with blame("input_file" if cfg.input_file else "valid_data" if cfg.valid_data else "val_data"):
        pairs = list(source.pairs())
    if all(pair.benchmark == "plain" for pair in pairs):
        say("note: plain text has no contexts to generate for, so it is judged by its loss alone")
        return None
    for pair in pairs:
        if len(pair.completion) > MAX_TEXT:
            raise UserError(f"{pair.where}: too long to be scored; shorten it, or give --generate=false")
    groups = References.group(pairs, cfg.filter, cfg.ref_unique_file, cfg.eval_samples)
    benchmark = pairs[0].benchmark if cfg.ref_type == "auto" else cfg.ref_type
    return References(pairs, groups, benchmark, cfg.ref_num, cfg.tokenize, cfg.lower, cfg.eos_token_id)


def check_reach(references: References, encoder: Encoder, cfg: AnyConfig) -> dict[str, float]:
    """Warns of what keeps the search from the right answers. Returns `cut_prompts`, if there are any."""
    pairs = [references.pairs[row] for rows in references.groups for row in rows]
    long, stopped = [], []
    for pair, _, completion in encoded(pairs, encoder):
        if len(completion) - 1 > cfg.eval_len:
            long.append(pair.where)
        if any(token in references.stops for token in completion[:-2]):
            stopped.append(pair.where)
    problems = [
        (long, f"are longer than --eval_len {cfg.eval_len}", "raise it"),
        (stopped, "go on after a token of --eos_token_id", f"give --eos_token_id {encoder.ends([0])[0]}"),
    ]
    for places, problem, fix in problems:
        if places:
            say(f"warning: {len(places)} of {len(pairs)} references {problem}, such as {places[0]}; {fix}")
    cut = count_cut_prompts([pair.where for pair in references.prompt_pairs()], references.prompts(encoder), cfg)
    return {"cut_prompts": cut} if cut else {}


def answer_to(prompt: list[int], ids: list[int], encoder: Encoder, cfg: AnyConfig) -> dict[str, Any]:
    """For --mode predict: the text as `References.texts` gives it to the scorers, and how much of the prompt is cut."""
    is_record = cfg.data_kind == "records" or (cfg.data_kind == "auto" and RECORD.fullmatch(encoder.decode(prompt)))
    content = encoder.decode(ids)
    answer: dict[str, Any] = {"prediction": first_paragraph(content) if is_record else content.strip()}
    if len(prompt) > cfg.seq_len - cfg.eval_len:
        answer["cut_tokens"] = len(prompt) - (cfg.seq_len - cfg.eval_len)
    return answer


def ids_file(cfg: AnyConfig) -> str:
    """Where the generated ids go."""
    is_elsewhere = cfg.output_file.startswith("/") or "://" in cfg.output_file
    return cfg.output_file if is_elsewhere else files.join(cfg.out_dir, cfg.output_file)


def text_scores(
    references: References, predictions: list[list[int]], encoder: Encoder, cfg: AnyConfig
) -> dict[str, float]:
    """Scores the predictions, prints a few, and writes the files that the official scorers read."""
    guesses, _ = references.texts(predictions, encoder)
    for pair, guess in zip(references.prompt_pairs(), guesses[:3]):
        say(f"{_text(pair.context, encoder)[:2000]}  ->  {guess}")
    name = "references.txt" if references.benchmark == "e2e" else "references"
    pred_url = cfg.output_pred_file or files.join(cfg.out_dir, "samples", "predictions.txt")
    ref_url = cfg.output_ref_file or files.join(cfg.out_dir, "samples", name)
    return references.score(predictions, encoder, pred_url, ref_url)


def _write_lines(url: str, lines: Sequence[str], end: str = "\n") -> None:
    files.write_bytes(url, ("\n".join(lines) + end).encode(errors="replace"))
