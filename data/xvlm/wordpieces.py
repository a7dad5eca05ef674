"""X-VLM's text: cleaning, tokens without a closing [SEP], and the choice of tokens to mask."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import RandomState

from ..scores import UNSPACED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WORD_START = "\u0120"  # RoBERTa's mark on a word's first piece. BERT marks the other pieces, with ##
SENTENCEPIECE_START = "\u2581"  # the same, in multilingual encoders


def _without_marks(sentence: str) -> str:
    sentence = re.sub(r"""[,.'!?"()*#:;~]""", "", sentence.lower())
    return re.sub(r"[-/]", " ", sentence)


def _first_words(sentence: str, count: int | None) -> str:
    return " ".join(sentence.split(" ")[:count])


def clean_caption(sentence: str, max_words: int | None = None) -> str:
    sentence = _without_marks(sentence).replace("<person>", "person")
    sentence = re.sub(r"\s{2,}", " ", sentence)
    return _first_words(sentence.rstrip("\n").strip(" "), max_words)


def clean_question(sentence: str, max_words: int | None = None) -> str:
    return _first_words(_without_marks(sentence).rstrip(" "), max_words)


class Vocabulary:
    """A BERT or RoBERTa tokenizer. Text that looks like a special token stays text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.pieces: list[str] = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self.cls: int = tokenizer.cls_token_id
        self.sep: int = tokenizer.sep_token_id
        self.mask: int = tokenizer.mask_token_id
        self.special = set(tokenizer.all_special_ids)
        self._spellings: dict[str, str] = {}
        starts_word = np.array([piece.startswith(WORD_START) for piece in self.pieces])
        starts_sentencepiece = np.array([piece.startswith(SENTENCEPIECE_START) for piece in self.pieces])
        self.is_sentencepiece = starts_sentencepiece.mean() > 0.1
        if self.is_sentencepiece:
            self.continues = ~starts_sentencepiece
        elif starts_word.mean() > 0.1:  # a multilingual BERT has that letter too, in a few pieces
            self.continues = ~starts_word  # for each id, whether it continues a word
        else:
            self.continues = np.array([piece.startswith("##") for piece in self.pieces])

    def encode(self, sentence: str, tokenized: bool = False) -> list[int]:
        """With `tokenized`, the sentence is word pieces between spaces."""
        if tokenized:
            ids = self.tokenizer.convert_tokens_to_ids(sentence.split())
            return [self.tokenizer.unk_token_id if i in self.special else i for i in ids]
        sentence = sentence.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        return self.tokenizer.encode(sentence, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Not for RoBERTa's pieces. Special tokens are left out."""
        pieces = [self.pieces[i] for i in ids if i not in self.special and i < len(self.pieces)]
        if self.is_sentencepiece:
            return "".join(pieces).replace(SENTENCEPIECE_START, " ").strip()
        sentence = " ".join(pieces)
        sentence = sentence.replace(" ##", "").replace(" ' ", "'")
        sentence = unicodedata.normalize("NFC", sentence)  # an uncased BERT takes Korean's syllables apart
        sentence = re.sub(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])", "", sentence)
        return re.sub(r" ([.,?!])", r"\1", sentence)

    def respell(self, sentence: str) -> str:
        """As a decoder would write it: without accents, for an uncased BERT. A word that it cannot write stays."""
        for word in sentence.split():
            if word not in self._spellings:
                ids = self.encode(word)
                self._spellings[word] = word if self.tokenizer.unk_token_id in ids else self.decode(ids)
        return " ".join(self._spellings[word] for word in sentence.split())

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.pieces).encode()).hexdigest()
        return f"{len(self.pieces)} pieces ({digest[:12]})"


@dataclass
class Masking:
    """Draws the masks of MLM."""

    share: float = 0.25  # of a text's tokens
    most: int = 8  # tokens in a text
    whole_words: bool = True
    span_chance: float = 0.2
    longest_span: int = 3

    def __call__(self, ids: list[int], vocabulary: Vocabulary, rng: RandomState) -> tuple[list[int], list[int]]:
        """(the ids as the model sees them, the sorted places that it is asked about). ids[0] is [CLS]."""
        places = self._places(vocabulary.continues[ids], rng)
        masked = list(ids)
        for place, fate in zip(places, rng.rand(len(places))):  # as in BERT, one in ten stays as it is
            if fate < 0.8:
                masked[place] = vocabulary.mask
            elif fate < 0.9:
                masked[place] = rng.randint(len(vocabulary.pieces))
        return masked, places

    def _places(self, continues_word: np.ndarray, rng: RandomState) -> list[int]:
        length = len(continues_word)
        budget = min(self.most, max(1, round(length * self.share)))
        chosen: set[int] = set()
        for start in (1 + rng.permutation(length - 1)).tolist():
            if len(chosen) >= budget:
                break
            if start in chosen:
                continue
            is_span = self.longest_span > 1 and rng.rand() < self.span_chance
            size = rng.randint(2, self.longest_span + 1) if is_span else 1
            end = min(length, start + size)
            while self.whole_words and start > 1 and continues_word[start]:
                start -= 1
            while self.whole_words and end < length and continues_word[end]:
                end += 1
            chosen.update(range(start, end))
        within_budget = rng.permutation(sorted(chosen))[:budget]  # the last word or span may have gone over
        return sorted(within_budget.tolist())
