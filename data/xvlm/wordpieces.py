"""X-VLM's text: cleaning, tokens without a closing [SEP], and the choice of tokens to mask."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def _without_marks(sentence: str) -> str:
    return re.sub(r"[-/]", " ", re.sub(r"""[,.'!?"()*#:;~]""", "", sentence.lower()))


def clean_caption(sentence: str, max_words: int | None = None) -> str:
    sentence = re.sub(r"\s{2,}", " ", _without_marks(sentence).replace("<person>", "person"))
    return " ".join(sentence.rstrip("\n").strip(" ").split(" ")[:max_words])


def clean_question(sentence: str, max_words: int | None = None) -> str:
    return " ".join(_without_marks(sentence).rstrip(" ").split(" ")[:max_words])


class Vocabulary:
    """A BERT or RoBERTa tokenizer. Text that looks like a special token stays text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.pieces = tokenizer, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self.cls, self.sep, self.mask = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id
        self.special = set(tokenizer.all_special_ids)
        marks_starts = any(piece.startswith("\u0120") for piece in self.pieces)  # RoBERTa marks a word's first piece
        self.continues = np.array([p[:1] != "\u0120" if marks_starts else p.startswith("##") for p in self.pieces])

    def encode(self, sentence: str, tokenized: bool = False) -> list[int]:
        if tokenized:
            ids = self.tokenizer.convert_tokens_to_ids(sentence.split())
            return [self.tokenizer.unk_token_id if i in self.special else i for i in ids]
        sentence = sentence.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        return self.tokenizer.encode(sentence, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        """BERT's pieces only, without special tokens."""
        sentence = " ".join(self.pieces[i] for i in ids if i not in self.special and i < len(self.pieces))
        return re.sub(r" ([.,?!])", r"\1", sentence.replace(" ##", "").replace(" ' ", "'"))

    def fingerprint(self) -> str:
        return f"{len(self.pieces)} pieces ({hashlib.sha256(repr(self.pieces).encode()).hexdigest()[:12]})"


@dataclass
class Masking:
    share: float = 0.25
    most: int = 8
    whole_words: bool = True
    span_chance: float = 0.2
    longest_span: int = 3

    def __call__(
        self, ids: list[int], vocabulary: Vocabulary, rng: np.random.RandomState
    ) -> tuple[list[int], list[int]]:
        """(the ids as the model sees them, the sorted places that it is asked about). ids[0] is [CLS]."""
        budget, chosen = min(self.most, max(1, round(len(ids) * self.share))), set[int]()
        continues = vocabulary.continues[ids] & self.whole_words
        for start in (1 + rng.permutation(len(ids) - 1)).tolist():
            if len(chosen) >= budget:
                break
            if start in chosen:
                continue
            is_span = self.longest_span > 1 and rng.rand() < self.span_chance
            end = min(len(ids), start + (rng.randint(2, self.longest_span + 1) if is_span else 1))
            while start > 1 and continues[start]:
                start -= 1
            while end < len(ids) and continues[end]:
                end += 1
            chosen.update(range(start, end))
        places, masked = sorted(rng.permutation(sorted(chosen))[:budget].tolist()), list(ids)
        for place, fate in zip(places, rng.rand(len(places))):
            if fate < 0.9:
                masked[place] = vocabulary.mask if fate < 0.8 else rng.randint(len(vocabulary.pieces))
        return masked, places
