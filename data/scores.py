"""Scorers for generated text, without Java: BLEU, NIST, ROUGE-L, CIDEr-D, TER, VQA accuracy and recall.

Most take hypotheses and, for each, a group of references. The first four are defined as in the E2E
challenge's scorer (tuetschek/e2e-metrics), which follows mteval-v13a and COCO's caption scorer.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

PTB_TOKEN = re.compile(
    r"""\w+(?=n't\b) | n't\b | '(?:s|re|ve|ll|d|m)\b   # clitics
    | (?:[a-z]\.){2,} | (?:st|ave|blvd|mt|mr|mrs|dr)\.   # abbreviations keep their stop
    | (?<!\S)-\d+(?:[.,:]\d+)* | \d+(?:[.,:]\d+)+        # numbers with a sign or with separators
    | \w+(?:[-/]\w+)* | \.\.\. | -- | \S""",
    re.VERBOSE,
)
PTB_DROPPED = {".", "?", "!", ",", ":", ";", "-", "--", "...", '"', "'", "`", "\u201c", "\u201d", "\u2018"}


def ptb_tokens(sentence: str) -> list[str]:
    """A close stand-in for the Stanford tokenizer as COCO's scorer runs it: lower case, punctuation dropped."""
    sentence = sentence.lower().replace("\u00a3", "#").replace("\u2019", "'")
    return [token for token in PTB_TOKEN.findall(sentence) if token not in PTB_DROPPED]


def ngrams(tokens: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))


def mteval_tokens(sentence: str) -> list[str]:
    """mteval-v13a: punctuation is split off, except within numbers, hyphens after a letter, and apostrophes."""
    for entity, mark in [("&quot;", '"'), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")]:
        sentence = sentence.replace(entity, mark)
    return re.sub(r"""[!-&(-+/:-@\[-`{-~]|(?<![0-9])[.,]|[.,](?![0-9])|(?<=[0-9])-""", r" \g<0> ", sentence).split()


def _hits(guess: list[str], group: list[list[str]], n: int) -> Counter[tuple[str, ...]]:
    """The n-grams of a hypothesis, each at most as often as one of the references has it."""
    most: Counter[tuple[str, ...]] = Counter()
    for truth in group:
        most |= ngrams(truth, n)
    return ngrams(guess, n) & most


def _tokenized(hypotheses: Sequence[str], references: Sequence[Sequence[str]], lower: bool) -> list[tuple[Any, Any]]:
    def tokens(sentence: str) -> list[str]:
        return mteval_tokens(sentence.lower() if lower else sentence)

    return [(tokens(guess), list(map(tokens, group))) for guess, group in zip(hypotheses, references)]


def bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], style: str = "e2e", order: int = 4) -> float:
    """Corpus BLEU from 0 to 1, unsmoothed. The style "moses" is multi-bleu-detok's, which keeps case."""
    pairs, logs = _tokenized(hypotheses, references, lower=style == "e2e"), []
    for n in range(1, order + 1):
        hits = sum(sum(_hits(guess, group, n).values()) for guess, group in pairs)
        counts = [len(guess) - n + 1 for guess, _ in pairs]
        total = sum(count for count in counts if count > 0 or style == "e2e")  # E2E's scorer adds negative ones too
        if hits == 0 or total <= 0:
            return 0.0
        logs.append(math.log(hits / total))
    closest = sum(min((abs(len(truth) - len(guess)), len(truth)) for truth in group)[1] for guess, group in pairs)
    return math.exp(fmean(logs) + min(0.0, 1 - closest / sum(len(guess) for guess, _ in pairs)))


def nist(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    pairs = _tokenized(hypotheses, references, lower=True)
    seen: Counter[tuple[str, ...]] = Counter()
    for truth in (truth for _, group in pairs for truth in group):
        seen[()] += len(truth)
        for n in range(1, 6):
            seen.update(ngrams(truth, n))
    score = 0.0
    for n in range(1, 6):
        hits = (hit for guess, group in pairs for hit in _hits(guess, group, n).items())
        information = sum(count * math.log2(seen[gram[:-1]] / seen[gram]) for gram, count in hits)
        score += information / max(1, sum(len(guess) - n + 1 for guess, _ in pairs))
    if not score:
        return 0.0
    ratio = sum(len(guess) for guess, _ in pairs) / sum(fmean(map(len, group)) for _, group in pairs)
    return score * 0.5 ** ((math.log(min(1.0, ratio)) / math.log(1.5)) ** 2)  # halved at two thirds of the length


def _common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    row = [0] * (len(b) + 1)
    for word in a:
        above, row = row, [0]
        for j, other in enumerate(b):
            row.append(above[j] + 1 if word == other else max(row[j], above[j + 1]))
    return row[-1]


def rouge_l(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    scores = []
    for guess, group in zip(map(ptb_tokens, hypotheses), references):
        shared = [(_common_subsequence(guess, truth), len(truth)) for truth in map(ptb_tokens, group)]
        precision = max(common for common, _ in shared) / max(1, len(guess))
        recall = max(common / max(1, length) for common, length in shared)
        scores.append((1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision) if recall else 0.0)
    return fmean(scores)


def _edit_distance(words: Sequence[str], places: dict[str, int], length: int) -> int:
    """Levenshtein distance by Myers' bit vectors. `places` has, for each word of the other text, a bit where it is."""
    rises, falls, distance, last = -1, 0, length, 1 << (length - 1)
    for word in words:
        match = places.get(word, 0) | falls
        same = (((match & rises) + rises) ^ rises) | match
        up, down = falls | ~(same | rises), rises & same
        distance += bool(up & last) - bool(down & last)
        up = (up << 1) | 1
        rises, falls = (down << 1) | ~(same | up), up & same
    return distance


def _edit_rate(guess: list[str], truth: list[str]) -> float:
    """Greedily move the phrase that saves the most edits to where the reference has it; each move costs one."""
    places = {word: sum(1 << j for j, other in enumerate(truth) if other == word) for word in truth}
    shifts, distance = 0, _edit_distance(guess, places, len(truth))
    while True:
        best = 0, guess
        for i, j in itertools.product(range(len(guess)), range(len(truth))):
            if i != j and guess[i] == truth[j]:
                size = len(os.path.commonprefix([guess[i:], truth[j:]]))
                rest = guess[:i] + guess[i + size :]
                moved = rest[:j] + guess[i : i + size] + rest[j:]
                best = max(best, (distance - _edit_distance(moved, places, len(truth)), moved))
        if best[0] == 0:
            return (shifts + distance) / len(truth)
        shifts, distance, guess = shifts + 1, distance - best[0], best[1]


def ter(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """As WebNLG's scorer has it through pyter: the mean of each hypothesis's lowest rate. Words are split at spaces."""
    return fmean(
        min((_edit_rate(guess.split(), truth.split()) for truth in set(group) if truth.split()), default=1.0)
        for guess, group in zip(hypotheses, references)
    )


def document_frequency(groups: Sequence[Sequence[Sequence[str]]]) -> Counter[tuple[str, ...]]:
    return Counter(gram for group in groups for gram in {g for s in group for n in range(1, 5) for g in ngrams(s, n)})


def cider(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: Callable[[str], list[str]] = ptb_tokens,
    known: tuple[Mapping[tuple[str, ...], float], float] | None = None,
) -> list[float]:
    """CIDEr-D of each hypothesis, from 0 to 10. `known` is (document frequencies, documents), by default of these."""
    guesses, groups = list(map(tokenize, hypotheses)), [list(map(tokenize, group)) for group in references]
    frequency, documents = known or (document_frequency(groups), len(groups))

    def weights(tokens: list[str], n: int) -> dict[tuple[str, ...], float]:
        return {g: count * math.log(documents / max(1, frequency.get(g, 0))) for g, count in ngrams(tokens, n).items()}

    def similarity(guess: list[str], truth: list[str], n: int) -> float:
        ours, theirs = weights(guess, n), weights(truth, n)
        norm = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        overlap = sum(min(weight, theirs[g]) * theirs[g] for g, weight in ours.items() if g in theirs)
        return overlap / norm * math.exp(-((len(guess) - len(truth)) ** 2) / 72) if norm else 0.0

    return [
        10 * sum(similarity(guess, truth, n) for truth in group for n in range(1, 5)) / (4 * len(group))
        for guess, group in zip(guesses, groups)
    ]


def coco_scores(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Under pycocoevalcap's names, less METEOR and SPICE, which need Java."""
    guesses = [" ".join(ptb_tokens(hypothesis)) for hypothesis in hypotheses]
    groups = [[" ".join(ptb_tokens(reference)) for reference in group] for group in references]
    bleus = {f"Bleu_{order}": bleu(guesses, groups, "moses", order) for order in range(1, 5)}
    return {**bleus, "ROUGE_L": rouge_l(hypotheses, references), "CIDEr": fmean(cider(hypotheses, references))}


def recalls(
    texts_of: np.ndarray, images_of: np.ndarray, image_labels: np.ndarray, text_labels: np.ndarray
) -> dict[str, float]:
    """In percent, from each image's best texts and each text's best images, in order. Equal labels are a match."""
    found = {}
    for side, hits in [
        ("txt", text_labels[texts_of] == image_labels[:, None]),
        ("img", image_labels[images_of] == text_labels[:, None]),
    ]:
        at = {f"{side}_r{k}": 100 * float(hits[:, :k].any(1).mean()) for k in (1, 5, 10)}
        found.update({**at, f"{side}_r_mean": fmean(at.values())})
    return {**found, "r_mean": (found["txt_r_mean"] + found["img_r_mean"]) / 2}


NUMBERS = {word: str(i) for i, word in enumerate("zero one two three four five six seven eight nine ten".split())}
NUMBERS["none"] = "0"
CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't could've might've must've not've should've would've they've we've
    what've where've who've you've he'd how'd it'd someone'd something'd there'd they'd where'd who'd you'd how'll it'll
    somebody'll someone'll something'll they'll what'll who'll why'll you'll he's how's somebody's someone's that's
    there's what's when's where's who's why's there're they're what're why're you're ma'am o'clock y'all 'twas
"""
APOSTROPHES = {word.replace("'", ""): word for word in CONTRACTIONS.split()}


def _without_punctuation(answer: str) -> str:
    has_number, result = re.search(r"\d,\d", answer), answer
    for mark in ';/[]"{}()=+\\_-><@`,?!':
        result = result.replace(mark, "" if has_number or f"{mark} " in answer or f" {mark}" in answer else " ")
    return re.sub(r"\.(?!\d)", "", result)


def normalise_answer(answer: str) -> str:
    words = _without_punctuation(re.sub(r"[\n\t]", " ", answer).strip()).lower().split()
    return " ".join(APOSTROPHES.get(word, NUMBERS.get(word, word)) for word in words if word not in ("a", "an", "the"))


def vqa_accuracy(prediction: str, answers: Sequence[str], official: bool = False) -> float:
    """From 0 to 1: the mean, leaving out each human answer in turn, of min(1, matches among the rest / 3).

    Both sides are normalised, as in OpenFlamingo's evaluation. The `official` scorer only takes the punctuation out
    of the human answers, and not even that if they all agree.
    """
    normalise: Any = normalise_answer if not official else _without_punctuation if len(set(answers)) > 1 else str
    matches = [normalise(answer) == normalise_answer(prediction) for answer in answers]
    return sum(min(1.0, (sum(matches) - own) / 3) for own in matches) / len(matches)
