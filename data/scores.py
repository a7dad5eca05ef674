"""Scorers for generated text: CIDEr-D (Vedantam et al. 2015) and VQA accuracy (Antol et al. 2015), without Java."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

PTB_TOKEN = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,]\d+)+|\w+(?:-\w+)*|\.\.\.|--|\S")
PTB_DROPPED = {".", "?", "!", ",", ":", ";", "-", "--", "...", '"', "'", "`", "\u201c", "\u201d", "\u2018"}


def ptb_tokens(sentence: str) -> list[str]:
    """A close stand-in for the Stanford tokenizer as COCO's scorer runs it: lower case, punctuation dropped."""
    sentence = sentence.lower().replace("\u00a3", "#").replace("\u2019", "'")
    return [token for token in PTB_TOKEN.findall(sentence) if token not in PTB_DROPPED]


def ngrams(tokens: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))


def cider(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """CIDEr-D of each hypothesis, from 0 to 10, with document frequencies taken from these references."""
    guesses = [ptb_tokens(hypothesis) for hypothesis in hypotheses]
    groups = [[ptb_tokens(reference) for reference in group] for group in references]
    frequency = Counter(
        gram for group in groups for gram in {g for tokens in group for n in range(1, 5) for g in ngrams(tokens, n)}
    )

    def weights(tokens: list[str], n: int) -> dict[tuple[str, ...], float]:
        return {g: count * math.log(len(groups) / max(1, frequency[g])) for g, count in ngrams(tokens, n).items()}

    def similarity(guess: list[str], truth: list[str], n: int) -> float:
        ours, theirs = weights(guess, n), weights(truth, n)
        norm = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        overlap = sum(min(weight, theirs[g]) * theirs[g] for g, weight in ours.items() if g in theirs)
        return overlap / norm * math.exp(-((len(guess) - len(truth)) ** 2) / 72) if norm else 0.0

    return [
        10 * sum(similarity(guess, truth, n) for truth in group for n in range(1, 5)) / (4 * len(group))
        for guess, group in zip(guesses, groups)
    ]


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


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """From 0 to 1: the mean, leaving out each human answer in turn, of min(1, matches among the rest / 3).

    Both sides are normalised, as in OpenFlamingo's evaluation.
    """
    matches = [normalise_answer(answer) == normalise_answer(prediction) for answer in answers]
    return sum(min(1.0, (sum(matches) - own) / 3) for own in matches) / len(matches)
