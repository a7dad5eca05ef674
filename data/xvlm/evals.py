"""X-VLM's held-out entries, the scores that need no model, and the reward of self-critical training."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import scores
from ..batching.order import subset
from ..batching.wording import warn_if_out_of_reach
from ..errors import UserError, blame
from ..formats import images, pickles
from ..formats.taskfiles import Entry, as_list
from ..run.fields import AnyConfig
from .batches import AnyTask, Source, make_reader, read_entries
from .towers import Parts
from .wordpieces import Vocabulary, clean_caption

# ---------------------------------------------------------------------------------------------------------------------
# Entries


class Split(NamedTuple):
    name: str  # val or test
    entries: list[Entry]
    source: Source


def split_of(cfg: AnyConfig, task: AnyTask, parts: Parts, name: str, entries: list[Entry]) -> Split:
    """Held-out entries are read like the task's first stream, without augmentation."""
    reader = make_reader(cfg, task, parts, training=False)
    convert = getattr(reader, task.STREAMS[0].reader)
    return Split(name, entries, Source(f"{name}_file", entries, convert))


def open_splits(cfg: AnyConfig, task: AnyTask, parts: Parts) -> dict[str, Split]:
    """Where there is no --val_file, the test entries whose "split" is "val" take its place."""
    val = read_entries(cfg, task, "val_file") if cfg.val_file else []
    test = read_entries(cfg, task, "test_file") if cfg.test_file else []
    if not val:
        val = [entry for entry in test if entry.get("split") == "val"]
        test = [entry for entry in test if entry.get("split") != "val"]
    splits = {}
    for name, entries in [("val", val), ("test", test)]:
        if entries:
            chosen = sorted(subset(len(entries), cfg.eval_samples))
            splits[name] = split_of(cfg, task, parts, name, [entries[number] for number in chosen])
    return splits


def each_image_with_each_text(urls: list[str], sentences: list[str]) -> list[Entry]:
    """For --mode sample in VQA, which reads "question", and in grounding, which reads "text"."""
    entries = []
    for url in urls:
        entries += [{"urls": [url], "question": sentence, "text": sentence} for sentence in sentences]
    return entries


def texts_dealt_to_images(urls: list[str], sentences: list[str]) -> list[Entry]:
    """For --mode sample in retrieval. Each image ranks every text, whichever entry holds it."""
    if not sentences:
        return []
    entries = []
    for number, url in enumerate(urls):
        share = sentences[number :: len(urls)] or sentences[:1]  # an entry must have a caption
        entries.append({"urls": [url], "caption": share})
    return entries


def numbered(captions: Sequence[str]) -> str:
    """As "1. a dog 2. a cat", without repeats."""
    return " ".join(f"{rank}. {caption}" for rank, caption in enumerate(dict.fromkeys(captions), 1))


def image_size(entry: Entry) -> tuple[int, int]:
    if "width" in entry:
        return entry["width"], entry["height"]
    return images.read(entry["urls"][0]).size


# ---------------------------------------------------------------------------------------------------------------------
# Scores


class Shortlist(NamedTuple):
    """One direction of retrieval: the texts for each image, or the images for each text."""

    candidates: np.ndarray  # (queries, at least k): the nearest by their features, the best first
    logits: np.ndarray  # (queries, k): ITM's for the first k of those

    def reranked(self) -> np.ndarray:
        """The first k candidates in the order of their logits, and then the rest as they were."""
        k = self.logits.shape[1]
        order = np.argsort(-self.logits, axis=1, kind="stable")
        return np.concatenate([np.take_along_axis(self.candidates, order, 1), self.candidates[:, k:]], 1)


def recall_scores(
    for_images: Shortlist, for_texts: Shortlist, image_labels: np.ndarray, text_labels: np.ndarray
) -> dict[str, float]:
    """The recalls after re-ranking, their mean before it, and their mean with the images' labels shuffled."""
    texts = for_images.reranked()
    pictures = for_texts.reranked()
    before = scores.recalls(for_images.candidates, for_texts.candidates, image_labels, text_labels)
    shuffled_labels = image_labels[subset(len(image_labels), 0)]
    return {
        **scores.recalls(texts, pictures, image_labels, text_labels),
        "r_mean_itc": before["r_mean"],
        "r_mean_chance": scores.recalls(texts, pictures, shuffled_labels, text_labels)["r_mean"],
    }


def answer_credit(guess: str, answer: str | list[str]) -> float:
    """VQA's official accuracy against a list of people's answers; exact match against a single answer."""
    truths = as_list(answer)
    if len(truths) > 1:
        return scores.vqa_accuracy(guess, truths, official=True)
    return 1.0 if scores.folded(guess) == scores.folded(truths[0]) else 0.0


def comparable_captions(
    predictions: Sequence[str], references: Sequence[Sequence[str]], vocabulary: Vocabulary, official: bool
) -> tuple[list[str], list[list[str]]]:
    """Both, ready to be scored. A decoder is not blamed for what its tokenizer cannot write, such as accents.

    Nor is it for writing a reference as training has cleaned it, "t shirt" for "T-shirt", except in `official` scores.
    """

    def respelled(reference: str) -> str:
        return re.sub(r"\S+", lambda word: word[0] if word[0].isascii() else vocabulary.respell(word[0]), reference)

    def as_taught(reference: str) -> list[str]:
        return scores.ptb_tokens(vocabulary.respell(clean_caption(reference)))

    guesses = []
    for prediction, group in zip(predictions, references):
        said = scores.ptb_tokens(prediction)
        meant = [] if official else [reference for reference in group if as_taught(reference) == said]
        guesses.append(respelled(meant[0]) if meant else prediction)
    return guesses, [list(map(respelled, group)) for group in references]


def _some_answers(splits: Mapping[str, Split], field: str) -> list[list[str]]:
    """Those of a sample of the entries that have any."""
    answers = [as_list(entry[field]) for split in splits.values() for entry in split.entries if entry.get(field)]
    return [answers[number] for number in subset(len(answers), 1000)]


def warn_of_caption_lengths(cfg: AnyConfig, vocabulary: Vocabulary, splits: Mapping[str, Split]) -> None:
    """The search only makes captions from --min_length to --max_length."""
    opening = 1 + len(vocabulary.encode(cfg.prompt))  # with [CLS]
    lengths = []
    for captions in _some_answers(splits, "caption"):
        lengths.append([opening + len(vocabulary.encode(clean_caption(caption))) for caption in captions])
    if not lengths:
        return
    too_long = f"their captions are longer than --max_length {cfg.max_length}"
    too_short = f"their captions are shorter than --min_length {cfg.min_length}"
    warn_if_out_of_reach([min(of_image) <= cfg.max_length for of_image in lengths], "held-out", too_long)
    warn_if_out_of_reach([max(of_image) >= cfg.min_length for of_image in lengths], "held-out", too_short)


def warn_of_unlisted_answers(listed: Sequence[str], splits: Mapping[str, Split]) -> None:
    choices = set(map(scores.folded, listed))
    is_listed = [not choices.isdisjoint(map(scores.folded, answers)) for answers in _some_answers(splits, "answer")]
    warn_if_out_of_reach(is_listed, "held-out", "their answers are not in --answer_list")


# ---------------------------------------------------------------------------------------------------------------------
# The reward: CIDEr-D on whole words, with a word that marks the end


def words(sentence: str) -> list[str]:
    return [*scores.spaced(sentence).strip().removesuffix(".").split(), "<eos>"]


class Reward:
    """Without a table of document frequencies, each call takes them from its own references."""

    def __init__(self, frequency: Mapping[tuple[str, ...], float] | None = None, documents: float = 0) -> None:
        self.known = None if frequency is None else (frequency, documents)

    @classmethod
    def read(cls, url: str) -> Reward:
        """With the table in one of the original's pickles."""
        table = pickles.read(url)
        if not isinstance(table, dict) or not {"document_frequency", "ref_len"} <= set(table):
            raise UserError(f'{url}: expected a pickled dict with "document_frequency" and "ref_len"')
        return cls(table["document_frequency"], table["ref_len"])

    @classmethod
    def of(cls, references: Sequence[Sequence[str]]) -> Reward:
        """With a table counted in the captions of each image."""
        documents = [list(map(words, captions)) for captions in references]
        return cls(scores.document_frequency(documents), len(documents))

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        return scores.cider(hypotheses, references, words, self.known)


def open_reward(cached_tokens: str, training: Sequence[Entry], respell: Callable[[str], str] = str) -> Reward:
    """The reward that --cider_cached_tokens asks for. `respell` writes a caption as the decoder would."""
    if cached_tokens == "corpus":
        return Reward()
    if cached_tokens:
        with blame("cider_cached_tokens"):
            return Reward.read(cached_tokens)
    by_image = {entry["idx"]: entry["references"] for entry in training}
    return Reward.of([[respell(clean_caption(caption)) for caption in captions] for captions in by_image.values()])
