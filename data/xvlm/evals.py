"""X-VLM's held-out entries, the scores that need no model, and the reward of self-critical training."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import boxes, scores
from ..batching.order import subset
from ..batching.wording import warn_if_out_of_reach
from ..console import say
from ..errors import UserError, blame
from ..formats import pickles
from ..formats.taskfiles import Entry, as_list, image_of, read_answers
from ..run.fields import AnyConfig
from .batches import AnyTask, Source, make_reader, read_entries
from .entries import Entries, Own, usable
from .towers import Parts
from .wordpieces import Vocabulary, clean_caption

# ---------------------------------------------------------------------------------------------------------------------
# Entries


class Split(NamedTuple):
    name: str  # val or test
    entries: Entries | list[Entry]
    source: Source


def kind_of_entry(task: AnyTask) -> str:
    """The method of Reader for a held-out entry or an input. A model of regions is asked for one box at a time."""
    stream = task.STREAMS[0]
    return "expression_with_box" if stream.has_regions else stream.reader


def split_of(cfg: AnyConfig, task: AnyTask, parts: Parts, name: str, entries: Entries | list[Entry]) -> Split:
    """Held-out entries are read like the task's first stream, without augmentation."""
    reader = make_reader(cfg, task, parts, training=False)
    convert = getattr(reader, kind_of_entry(task))
    named_by = entries.flag if isinstance(entries, Entries) else ""
    return Split(name, entries, Source(f"{name}_file", entries, convert, named_by=named_by))


def open_splits(cfg: AnyConfig, task: AnyTask, parts: Parts, own: Own) -> dict[str, Split]:
    """Where there is no --val_file, the test entries whose "split" is "val" take its place."""
    val = read_entries(cfg, task, "val_file") if cfg.val_file else []
    test = read_entries(cfg, task, "test_file") if cfg.test_file else []
    splits = {}
    if not val and own.val:
        chosen = sorted(subset(len(own.val), cfg.eval_samples))
        splits["val"] = split_of(cfg, task, parts, "val", own.val.take(chosen))
    elif not val:
        val = [entry for entry in test if entry.get("split") == "val"]
        test = [entry for entry in test if entry.get("split") != "val"]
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
    return image_of(entry).size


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


def hot_box(heat: np.ndarray, width: int, height: int) -> boxes.Box:
    """Without candidates: the box around the patches that are at least half as hot as the hottest."""
    rows, columns = np.nonzero(heat >= heat.max() / 2)
    corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / len(heat)
    return boxes.from_corners(corners.tolist(), width, height)


FEWEST_TO_JUDGE = 30  # held-out entries


def comment_on(results: Mapping[str, float], entries: int) -> None:
    """Say what the scores on so many entries mean for the user, where that is easily missed."""
    if entries < FEWEST_TO_JUDGE:
        return
    for name, score in results.items():
        chance = results.get(f"{name}_chance")
        if chance is not None and score <= 1.2 * chance:
            say(
                f"warning: {name} is {score:.3g}, and chance gives {chance:.3g}: the model has learnt next to nothing. "
                "Look at samples/first_batch.png; then train longer, or start from a pre-trained X-VLM with --init"
            )
            return
    if results.get("r_mean", 0) < results.get("r_mean_itc", 0):
        say("note: re-ranking lowers the recall so far; --k_test 1 turns it off, in --mode predict too")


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
    some = [entry for split in splits.values() for entry in usable(split.entries, subset(len(split.entries), 1000))]
    return [as_list(entry[field]) for entry in some if entry.get(field)]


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


MOST_ANSWERS = 3128  # as in the original's list
COUNTED_ENTRIES = 100_000


def commonest_answers(entries: Sequence[Entry]) -> list[str]:
    """For VQA to choose from."""
    counts: Counter[str] = Counter()
    for entry in usable(entries, sorted(subset(len(entries), COUNTED_ENTRIES))):
        counts.update(as_list(entry["answer"]))
    answers = [answer for answer, _ in counts.most_common(MOST_ANSWERS)]
    say(f"the model chooses among the {len(answers):,} commonest answers of the training data; see --answer_list")
    return answers


def listed_answers(cfg: AnyConfig) -> list[str]:
    if not (cfg.answer_list or cfg.answers):
        raise UserError("--answer_list must name a JSON list of the answers to choose from")
    with blame("answer_list"):
        return read_answers(cfg.answer_list) if cfg.answer_list else cfg.answers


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
    entries = training.by_image() if isinstance(training, Entries) else training
    by_image = {entry["idx"]: entry["references"] for entry in entries}
    return Reward.of([[respell(clean_caption(caption)) for caption in captions] for captions in by_image.values()])
