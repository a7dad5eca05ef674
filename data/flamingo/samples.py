"""Flamingo's text: from a caption, an interleaved document or plain text to token ids and labels."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import Rejected, UserError

EOC, IMAGE = "<|endofchunk|>", "<image>"
IGNORE = -100  # the label of a token that is not a target
MAX_CHARACTERS = 64  # per token of the limit; text beyond that is never tokenized


class Vocabulary:
    """A transformers tokenizer with Flamingo's tokens added, in OpenFlamingo's order."""

    def __init__(self, tokenizer: Any, tokens: Sequence[str] = (EOC, IMAGE)) -> None:
        if tokenizer.eos_token is None:
            raise UserError("the tokenizer has no end-of-text token; give that of a causal language model")
        self.tokenizer, self.pretrained_size = tokenizer, len(tokenizer)
        tokenizer.add_tokens(list(tokens), special_tokens=True)
        if tokenizer.pad_token is None:  # never used here, but it has a row in OpenFlamingo's tables
            tokenizer.add_special_tokens({"pad_token": "<PAD>"})
        self.added: list[int] = tokenizer.convert_tokens_to_ids(list(tokens))
        self.eoc, self.image = self.added[:2]
        self.eos, self.size = tokenizer.eos_token_id, len(tokenizer)
        self.start = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
        self.special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def fingerprint(self) -> str:
        tokens = self.tokenizer.convert_ids_to_tokens(list(range(max(self.added) + 1)))
        return f"vocabulary {hashlib.sha256(repr([self.start, tokens]).encode()).hexdigest()[:12]}"

    def plain(self, text: str) -> list[int]:
        """Text alone, in which whatever looks like a special token stays text."""
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """Users' text (str) and special tokens (int) in turn, after the tokenizer's usual BOS."""
        if any(token in part for part in parts if isinstance(part, str) for token in self.special):
            return self.start + [i for part in parts for i in (self.plain(part) if isinstance(part, str) else [part])]
        # In one call where that is safe: some tokenizers treat the start of a text unlike the text after a token.
        whole = "".join(p if isinstance(p, str) else self.tokenizer.convert_ids_to_tokens(p) for p in parts)
        return self.start + self.tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]

    def parse(self, prompt: str) -> list[str | int]:
        """A prompt, where <image> and <|endofchunk|> are meant as tokens."""
        pieces = re.split(f"({re.escape(EOC)}|{re.escape(IMAGE)})", prompt)
        return [self.eoc if piece == EOC else self.image if piece == IMAGE else piece for piece in pieces if piece]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)


class Sample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # unshifted: the ids, with IGNORE where a token is not predicted
    images: list[Any]  # one for each <image> in ids, in their order; encoded bytes at first, later pixels
    cut: bool = False


def _tokenize(vocabulary: Vocabulary, parts: Sequence[str | int], limit: int) -> tuple[np.ndarray, bool]:
    ids = vocabulary.encode([part[: MAX_CHARACTERS * limit] if isinstance(part, str) else part for part in parts])
    return np.array(ids[:limit], np.int64), len(ids) > limit


def caption(vocabulary: Vocabulary, text: str, image: Any, limit: int) -> Sample:
    ids, cut = _tokenize(vocabulary, [vocabulary.image, text.strip(), vocabulary.eoc, vocabulary.eos], limit)
    return Sample(ids, np.where(ids == vocabulary.image, IGNORE, ids), [image], cut)


def plain_text(vocabulary: Vocabulary, text: str, limit: int) -> Sample:
    ids, cut = _tokenize(vocabulary, [text.strip(), vocabulary.eos], limit)
    return Sample(ids, ids, [], cut)


def interleaved_labels(ids: np.ndarray, image: int, eoc: int) -> np.ndarray:
    """Targets are the tokens after an <image>, up to and including the <|endofchunk|> that closes its chunk."""
    latest = np.maximum.accumulate(np.where((ids == image) | (ids == eoc), np.arange(len(ids)), -1))
    is_open = (latest >= 0) & (ids[latest] == image)
    return np.where(np.concatenate([[False], is_open[:-1]]) & (ids != image), ids, IGNORE)


@dataclass
class DocumentRules:
    threshold: float = 0.24  # least similarity of an image and its sentence
    matching: str = "argmax"  # or "assignment": one image to a sentence
    min_image_bytes: int = 11000
    min_images: int = 1
    max_images: int = 6
    max_tokens: int = 256
    drop_single: float = 0.5  # chance that a document with one image is dropped


def assign(scores: np.ndarray) -> list[tuple[int, int]]:
    """The one-to-one (row, column) pairs with the greatest total, by the Hungarian method's augmenting paths."""
    rows, columns = scores.shape
    if rows > columns:
        return sorted((row, column) for column, row in assign(scores.T))
    price, owner = np.zeros(columns), np.full(columns, -1)
    for row in range(rows):  # Dijkstra from this row to a free column, over the rows that it would displace
        distance, before, settled = price - scores[row], np.full(columns, -1), np.zeros(columns, bool)
        while True:
            column = int(np.where(settled, np.inf, distance).argmin())
            if owner[column] < 0:
                break
            settled[column] = True
            cost = price - scores[owner[column]]
            onward = distance[column] + cost - cost[column]
            better = ~settled & (onward < distance)
            distance[better], before[better] = onward[better], column
        price[settled] += distance[column] - distance[settled]
        while before[column] >= 0:
            owner[column], column = owner[before[column]], before[column]
        owner[column] = row
    return sorted((int(row), column) for column, row in enumerate(owner) if row >= 0)


def _split_mmc4(document: dict[str, Any], rules: DocumentRules) -> tuple[list[str], list[bytes]]:
    """The images in reading order, and the texts before, between and after them."""
    sentences, infos = document["text_list"], document["image_info"]
    contents = [base64.b64decode(info.get("image_base64") or "") for info in infos]
    usable = [i for i, content in enumerate(contents) if content and len(content) >= rules.min_image_bytes]
    if not usable or not sentences:
        raise Rejected("no_image", f"no embedded image of at least --mmc4_min_image_bytes {rules.min_image_bytes}")
    similarity = np.array(document["similarity_matrix"], float)
    if similarity.shape != (len(infos), len(sentences)) or not np.isfinite(similarity).all():
        raise ValueError("similarity_matrix must hold a number for each image and sentence")
    similarity = similarity[usable]
    pairs = assign(similarity) if rules.matching == "assignment" else list(enumerate(similarity.argmax(1)))
    placed = sorted((int(s), usable[i]) for i, s in pairs if similarity[i, s] >= rules.threshold)[: rules.max_images]
    if not placed:
        raise Rejected(
            "no_image", f"best similarity {similarity.max():.3g} < --mmc4_textsim_threshold {rules.threshold}"
        )
    edges = [0, *(sentence for sentence, _ in placed), len(sentences)]
    texts = [" ".join(sentences[a:b]) + (" " if a < b < len(sentences) else "") for a, b in zip(edges, edges[1:])]
    return texts, [contents[i] for _, i in placed]


def _split_chatgpt(document: dict[str, Any], rules: DocumentRules) -> tuple[list[str], list[bytes]]:
    pieces = re.split(r"(_!_IMAGE\d+_!_)", document["example"])
    if len(pieces) > 2 * rules.max_images + 1:  # cut just before the first marker that has no room
        pieces = [*pieces[: 2 * rules.max_images], pieces[2 * rules.max_images].removesuffix(" ")]
    return pieces[::2], [base64.b64decode(document["image_map"][marker]["base64_image"]) for marker in pieces[1::2]]


def interleaved(vocabulary: Vocabulary, document: Any, rules: DocumentRules, coin: float) -> Sample:
    """An MMC4 document or a ChatGPT sequence. One with a single image is dropped if coin <= rules.drop_single."""
    try:
        is_chatgpt = "is_gpt" in document
        texts, images = (_split_chatgpt if is_chatgpt else _split_mmc4)(document, rules)
    except KeyError as error:
        raise Rejected("bad_json", f"no field {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise Rejected("bad_json", str(error)) from None
    parts: list[str | int] = []
    for i, text in enumerate(texts):  # a marker swallows one space on each side
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        text = text.removesuffix(" ") if i < len(images) else text
        parts += [vocabulary.image, text.removeprefix(" "), vocabulary.eoc] if i else [text]
    ids, cut = _tokenize(vocabulary, [*parts, vocabulary.eos], rules.max_tokens)
    count = int((ids == vocabulary.image).sum())
    if count < rules.min_images:
        raise Rejected("too_few_images", f"{count} within the token limit < --mmc4_min_num_images {rules.min_images}")
    if count == 1 and not is_chatgpt and (coin <= rules.drop_single or ids[-1] == vocabulary.image):
        raise Rejected("single_image", "see --mmc4_drop_single")
    return Sample(ids, interleaved_labels(ids, vocabulary.image, vocabulary.eoc), images[:count], cut)
