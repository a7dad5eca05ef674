"""From a record of a shard to a sample: token ids, labels and images.

A record is a dict of its files' contents by extension, such as {"jpg": b"...", "txt": b"..."}. The `read_*` functions
at the end are those that the script's table of streams names, with one more in chats.py.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import Rejected, UserError
from ..formats import images as image_files
from ..formats import text as text_files
from ..run.fields import AnyConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

EOC = "<|endofchunk|>"  # ends the text that belongs to an image
IMAGE = "<image>"
IGNORE = -100  # the label of a token that is not a target
MAX_CHARACTERS = 64  # per token of the limit; text beyond that is never tokenized
PUNCTUATION = '.,;:!?()"“”…'  # that --plain_captions drops around words


class Vocabulary:
    """A transformers tokenizer with Flamingo's tokens added, in OpenFlamingo's order."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str] = (EOC, IMAGE)) -> None:
        if tokenizer.eos_token is None:
            raise UserError("the tokenizer has no end-of-text token; give that of a causal language model")
        self.tokenizer = tokenizer
        self.pretrained_size = len(tokenizer)
        tokenizer.add_tokens(list(tokens), special_tokens=True)
        if tokenizer.pad_token is None:  # never used here, but it has a row in OpenFlamingo's tables
            tokenizer.add_special_tokens({"pad_token": "<PAD>"})
        self.size = len(tokenizer)

        self.added: list[int] = tokenizer.convert_tokens_to_ids(list(tokens))
        self.eoc, self.image = self.added[:2]
        self.eos = tokenizer.eos_token_id
        begins_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self.start = [tokenizer.bos_token_id] if begins_with_bos else []
        self.special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def fingerprint(self) -> str:
        tokens = self.tokenizer.convert_ids_to_tokens(list(range(max(self.added) + 1)))
        digest = hashlib.sha256(repr([self.start, tokens]).encode()).hexdigest()
        return f"vocabulary {digest[:12]}"

    def plain(self, text: str) -> list[int]:
        """Text alone, in which whatever looks like a special token stays text."""
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """Users' text (str) and special tokens (int) in turn, after the tokenizer's usual BOS."""
        if any(isinstance(part, str) and self._spells_special(part) for part in parts):
            ids = list(self.start)
            for part in parts:
                ids += self.plain(part) if isinstance(part, str) else [part]
            return ids
        # In one call where that is safe: some tokenizers treat the start of a text unlike the text after a token.
        spelled = [part if isinstance(part, str) else self.tokenizer.convert_ids_to_tokens(part) for part in parts]
        return self.start + self.tokenizer("".join(spelled), add_special_tokens=False, verbose=False)["input_ids"]

    def _spells_special(self, text: str) -> bool:
        return any(token in text for token in self.special)

    def parse(self, prompt: str) -> list[str | int]:
        """A prompt, where <image> and <|endofchunk|> are meant as tokens."""
        id_of: dict[str, str | int] = {EOC: self.eoc, IMAGE: self.image}
        pieces = re.split(f"({re.escape(EOC)}|{re.escape(IMAGE)})", prompt)
        return [id_of.get(piece, piece) for piece in pieces if piece]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)


class Sample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # unshifted: the ids, with IGNORE where a token is not predicted
    images: list[Any]  # one for each <image> in ids, in their order; encoded bytes at first, later pixels
    cut: bool = False  # it was longer than the limit


def tokenize(vocabulary: Vocabulary, parts: Sequence[str | int], limit: int) -> tuple[np.ndarray, bool]:
    """(the first `limit` ids of texts and special tokens, whether there were more)."""
    shortened = [part[: MAX_CHARACTERS * limit] if isinstance(part, str) else part for part in parts]
    ids = vocabulary.encode(shortened)
    return np.array(ids[:limit], np.int64), len(ids) > limit


def caption(vocabulary: Vocabulary, text: str, image: Any, limit: int) -> Sample:
    ids, cut = tokenize(vocabulary, [vocabulary.image, text.strip(), vocabulary.eoc, vocabulary.eos], limit)
    labels = np.where(ids == vocabulary.image, IGNORE, ids)
    return Sample(ids, labels, [image], cut)


def bare_words(text: str) -> str:
    words = (word.strip(PUNCTUATION) for word in text.lower().split())
    return " ".join(filter(None, words))


def plain_text(vocabulary: Vocabulary, text: str, limit: int) -> Sample:
    ids, cut = tokenize(vocabulary, [text.strip(), vocabulary.eos], limit)
    return Sample(ids, ids, [], cut)


# ---------------------------------------------------------------------------------------------------------------------
# Interleaved documents


@dataclass
class DocumentRules:
    threshold: float = 0.24  # least similarity of an image and its sentence
    matching: str = "argmax"  # or "assignment": one image to a sentence
    min_image_bytes: int = 11000
    min_images: int = 1
    max_images: int = 6
    max_tokens: int = 256
    drop_single: float = 0.5  # chance that a document with one image is dropped


def interleaved_labels(ids: np.ndarray, image: int, eoc: int) -> np.ndarray:
    """Targets are the tokens after an <image>, up to and including the <|endofchunk|> that closes its chunk."""
    is_marker = (ids == image) | (ids == eoc)
    latest_marker = np.maximum.accumulate(np.where(is_marker, np.arange(len(ids)), -1))
    leaves_chunk_open = (latest_marker >= 0) & (ids[latest_marker] == image)
    is_in_chunk = np.concatenate([[False], leaves_chunk_open[:-1]])
    return np.where(is_in_chunk & (ids != image), ids, IGNORE)


def assign(scores: np.ndarray) -> list[tuple[int, int]]:
    """The one-to-one (row, column) pairs with the greatest total."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(-scores)
    return list(zip(rows.tolist(), columns.tolist()))


def _match(similarity: np.ndarray, rules: DocumentRules) -> list[tuple[int, int]]:
    """(images, sentences) -> the (sentence, image) pairs that are kept, in reading order."""
    best_sentences = similarity.argmax(1).tolist()
    pairs = assign(similarity) if rules.matching == "assignment" else enumerate(best_sentences)
    kept = [(sentence, image) for image, sentence in pairs if similarity[image, sentence] >= rules.threshold]
    if not kept:
        detail = f"best similarity {similarity.max():.3g} < --mmc4_textsim_threshold {rules.threshold}"
        raise Rejected("no_image", detail)
    return sorted(kept)[: rules.max_images]


def _split_mmc4(document: dict[str, Any], rules: DocumentRules) -> tuple[list[str], list[bytes]]:
    """(the texts before, between and after the images, the images in reading order)."""
    sentences = document["text_list"]
    contents = [base64.b64decode(info.get("image_base64") or "") for info in document["image_info"]]
    usable = [number for number, content in enumerate(contents) if content and len(content) >= rules.min_image_bytes]
    if not usable or not sentences:
        raise Rejected("no_image", f"no embedded image of at least --mmc4_min_image_bytes {rules.min_image_bytes}")
    similarity = np.array(document["similarity_matrix"], float)
    if similarity.shape != (len(contents), len(sentences)) or not np.isfinite(similarity).all():
        raise ValueError("similarity_matrix must hold a number for each image and sentence")

    placed = _match(similarity[usable], rules)
    edges = [0, *(sentence for sentence, _ in placed), len(sentences)]
    texts = []
    for first, end in zip(edges, edges[1:]):
        text = " ".join(sentences[first:end])
        is_continued = first < end < len(sentences)
        texts.append(f"{text} " if is_continued else text)
    return texts, [contents[usable[image]] for _, image in placed]


def _split_chatgpt(document: dict[str, Any], rules: DocumentRules) -> tuple[list[str], list[bytes]]:
    """Like `_split_mmc4`, for a text in which markers name the images."""
    pieces = re.split(r"(_!_IMAGE\d+_!_)", document["example"])
    texts = pieces[::2]
    markers = pieces[1::2]
    if len(markers) > rules.max_images:  # cut just before the first marker that has no room
        markers = markers[: rules.max_images]
        texts = texts[: rules.max_images + 1]
        texts[-1] = texts[-1].removesuffix(" ")
    return texts, [base64.b64decode(document["image_map"][marker]["base64_image"]) for marker in markers]


def interleaved(vocabulary: Vocabulary, document: Any, rules: DocumentRules, coin: float) -> Sample:
    """An MMC4 document or a ChatGPT sequence. One with a single image is dropped if coin <= rules.drop_single."""
    try:
        is_chatgpt = "is_gpt" in document
        texts, images = _split_chatgpt(document, rules) if is_chatgpt else _split_mmc4(document, rules)
    except KeyError as error:
        raise Rejected("bad_json", f"no field {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise Rejected("bad_json", str(error)) from None

    parts: list[str | int] = []
    for number, text in enumerate(texts):  # an <image> swallows one space on each side
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        if number < len(images):
            text = text.removesuffix(" ")
        if number == 0:
            parts.append(text)
        else:
            parts += [vocabulary.image, text.removeprefix(" "), vocabulary.eoc]
    ids, cut = tokenize(vocabulary, [*parts, vocabulary.eos], rules.max_tokens)

    count = int((ids == vocabulary.image).sum())
    if count < rules.min_images:
        raise Rejected("too_few_images", f"{count} within the token limit < --mmc4_min_num_images {rules.min_images}")
    if count == 1 and not is_chatgpt and (coin <= rules.drop_single or ids[-1] == vocabulary.image):
        raise Rejected("single_image", "see --mmc4_drop_single")
    labels = interleaved_labels(ids, vocabulary.image, vocabulary.eoc)
    return Sample(ids, labels, images[:count], cut)


# ---------------------------------------------------------------------------------------------------------------------
# One function for each stream. To have a record replaced by another, and counted, it raises Rejected.


class Settings(NamedTuple):
    """What a stream's function is given besides the record."""

    vocabulary: Vocabulary
    max_tokens: int  # the stream's --<name>_max_tokens
    rules: DocumentRules
    rng: np.random.RandomState | None  # draw from this alone, so that resuming stays exact; None for held-out records
    cfg: AnyConfig  # for flags of your own
    chat: Any = None  # the format of conversations, if a stream may have any; see chats.py


def text_member(members: dict[str, bytes], extension: str) -> str:
    """One of a record's files, as text."""
    if extension not in members:
        raise Rejected("missing_member", f"no .{extension} among .{', .'.join(members)}")
    try:
        content = text_files.decode(members[extension])
    except UnicodeDecodeError:
        raise Rejected("bad_text", f".{extension} is not UTF-8") from None
    if not content.strip():
        raise Rejected("empty", f".{extension} is empty")
    return content


def read_caption(record: dict[str, bytes], settings: Settings) -> Sample:
    """An image and its .txt."""
    if "txt" not in record and re.search(rb'"(conversations|messages|question)"', record.get("json", b"")):
        raise UserError("these shards hold conversations; give them to --chat_shards or --val_chat_shards")
    image = image_files.among(record)
    text = text_member(record, "txt")
    if getattr(settings.cfg, "plain_captions", False):
        text = bare_words(text)
    return caption(settings.vocabulary, text, image, settings.max_tokens)


def read_document(record: dict[str, bytes], settings: Settings) -> Sample:
    """A .json that holds sentences and images."""
    try:
        document = json.loads(text_member(record, "json"))
    except (ValueError, RecursionError):
        raise Rejected("bad_json", "not valid JSON") from None
    rules = replace(settings.rules, max_tokens=settings.max_tokens)
    coin = settings.rng.rand() if settings.rng else np.inf  # no held-out document is dropped by chance
    return interleaved(settings.vocabulary, document, rules, coin)


def read_text(record: dict[str, bytes], settings: Settings) -> Sample:
    """A .txt alone."""
    return plain_text(settings.vocabulary, text_member(record, "txt"), settings.max_tokens)
