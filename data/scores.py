"""Scorers for generated text, without Java: BLEU, NIST, ROUGE-L, TER, CIDEr-D, retrieval recall and VQA accuracy.

Most take hypotheses and, for each hypothesis, a group of references. Split into words, a hypothesis is called a guess
here, and a reference a truth. BLEU, NIST, ROUGE-L and CIDEr-D are defined as in the E2E challenge's scorer
(tuetschek/e2e-metrics), which follows mteval-v13a and COCO's caption scorer. Where those give a right answer 0,
as in scripts without spaces and in sets that are tiny or have only short texts, it gets its score here.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Tuple

import numpy as np

Gram = Tuple[str, ...]  # an n-gram: n words in a row

# ---------------------------------------------------------------------------------------------------------------------
# Words

UNSPACED = (  # for a character class: the scripts that put no spaces between words, with their punctuation
    "\u0e00-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese and Khmer
    "\u3001-\u312f\u31f0-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"  # Chinese and Japanese
)
PTB_TOKEN = re.compile(
    r"""\w+(?=n't\b) | n't\b | '(?:s|re|ve|ll|d|m)\b     # clitics
    | (?:[a-z]\.){2,} | (?:st|ave|blvd|mt|mr|mrs|dr)\.   # abbreviations keep their stop
    | (?<!\S)-\d+(?:[.,:]\d+)* | \d+(?:[.,:]\d+)+        # numbers with a sign or with separators
    | \w+(?:[-/]\w+)*                                    # words, which may be joined by hyphens or slashes
    | \.\.\. | -- | \S                                   # punctuation
    """,
    re.VERBOSE,
)
PTB_DROPPED = {".", "?", "!", ",", ":", ";", "-", "--", "...", '"', "'", "`", "\u201c", "\u201d", "\u2018"}

_MTEVAL_ENTITIES = {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}
_MTEVAL_PUNCTUATION = re.compile(
    r"""[!-&(-+/:-@\[-`{-~]              # ASCII punctuation, except ' , - and .
    | (?<![0-9])[.,] | [.,](?![0-9])     # stops and commas, except between two digits
    | (?<=[0-9])-                        # hyphens after a digit
    """,
    re.VERBOSE,
)


def spaced(sentence: str) -> str:
    """Each character of a script without spaces becomes a word. An accent is joined to its letter, where it can be."""
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", unicodedata.normalize("NFC", sentence))


def _is_foreign_punctuation(token: str) -> bool:
    is_english = token.isascii() or "\u2000" <= token <= "\u206f"  # with its dashes and quotation marks
    return len(token) == 1 and not is_english and unicodedata.category(token).startswith("P")


def ptb_tokens(sentence: str) -> list[str]:
    """A close stand-in for the Stanford tokenizer as COCO's scorer runs it: lower case, punctuation dropped."""
    sentence = spaced(sentence.lower())
    sentence = sentence.replace("\N{POUND SIGN}", "#")
    sentence = sentence.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    tokens = PTB_TOKEN.findall(sentence)
    return [token for token in tokens if token not in PTB_DROPPED and not _is_foreign_punctuation(token)]


def mteval_tokens(sentence: str) -> list[str]:
    """The tokenizer of mteval-v13a, which makes most punctuation marks words of their own."""
    for entity, mark in _MTEVAL_ENTITIES.items():
        sentence = sentence.replace(entity, mark)
    return _MTEVAL_PUNCTUATION.sub(r" \g<0> ", spaced(sentence)).split()


def ngrams(tokens: Sequence[str], n: int) -> Counter[Gram]:
    starts = range(len(tokens) - n + 1)
    return Counter(tuple(tokens[start : start + n]) for start in starts)


def _orders(highest: int, longest_text: int) -> range:
    """The lengths of the n-grams to compare. One that no text of the whole set reaches could only ever miss."""
    return range(1, max(1, min(highest, longest_text)) + 1)


# ---------------------------------------------------------------------------------------------------------------------
# BLEU and NIST


class _Segment(NamedTuple):
    """One hypothesis with its references, as words."""

    guess: list[str]
    truths: list[list[str]]

    def hits(self, n: int) -> Counter[Gram]:
        """The n-grams of the guess, each counted at most as often as one truth has it."""
        most: Counter[Gram] = Counter()
        for truth in self.truths:
            most |= ngrams(truth, n)
        return ngrams(self.guess, n) & most

    def tries(self, n: int) -> int:
        """How many n-grams the guess has. As in E2E's scorer, the number goes below 0 for a very short guess."""
        return len(self.guess) - n + 1

    def closest_length(self) -> int:
        """The length of the truth that is nearest to the guess in length. The shorter one wins a tie."""
        lengths = sorted(len(truth) for truth in self.truths)
        return min(lengths, key=lambda length: abs(length - len(self.guess)))

    def mean_length(self) -> float:
        return fmean([len(truth) for truth in self.truths])


def _segments(hypotheses: Sequence[str], references: Sequence[Sequence[str]], lower: bool) -> list[_Segment]:
    def words(sentence: str) -> list[str]:
        return mteval_tokens(sentence.lower() if lower else sentence)

    segments = []
    for hypothesis, group in zip(hypotheses, references):
        truths = [words(reference) for reference in group]
        segments.append(_Segment(words(hypothesis), truths))
    return segments


def bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], style: str = "e2e", order: int = 4) -> float:
    """Corpus BLEU from 0 to 1, unsmoothed. The style "e2e" ignores case; "moses" is multi-bleu-detok, and keeps it."""
    segments = _segments(hypotheses, references, lower=style == "e2e")
    longest = max((max(len(segment.guess), segment.closest_length()) for segment in segments), default=0)
    log_precisions = []
    for n in _orders(order, longest):
        hits = 0
        tries = 0
        for segment in segments:
            hits += sum(segment.hits(n).values())
            tries += segment.tries(n) if style == "e2e" else max(0, segment.tries(n))
        if hits == 0:
            return 0.0
        log_precisions.append(math.log(hits / max(hits, tries)))

    guess_length = sum(len(segment.guess) for segment in segments)
    truth_length = sum(segment.closest_length() for segment in segments)
    log_brevity_penalty = min(0.0, 1 - truth_length / guess_length)
    return math.exp(fmean(log_precisions) + log_brevity_penalty)


def nist(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Like BLEU, but a hit is worth the bits of information in its last word, given the words before."""
    orders = range(1, 6)
    segments = _segments(hypotheses, references, lower=True)
    occurrences: Counter[Gram] = Counter()  # in all references
    for segment in segments:
        for truth in segment.truths:
            occurrences[()] += len(truth)  # the empty n-gram stands before every word
            for n in orders:
                occurrences.update(ngrams(truth, n))

    score = 0.0
    for n in orders:
        bits = []
        hits = 0
        for segment in segments:
            for gram, count in segment.hits(n).items():
                hits += count
                bits.append(count * math.log2(occurrences[gram[:-1]] / occurrences[gram]))
        tries = sum(segment.tries(n) for segment in segments)
        score += sum(bits) / max(1, hits, tries)
    if not score:
        return 0.0

    guess_length = sum(len(segment.guess) for segment in segments)
    truth_length = sum(segment.mean_length() for segment in segments)
    ratio = min(1.0, guess_length / truth_length)
    halvings = (math.log(ratio) / math.log(1.5)) ** 2  # 1 at two thirds of the references' length
    return score * 0.5**halvings


# ---------------------------------------------------------------------------------------------------------------------
# ROUGE-L and TER

_EXACT_SEARCH = 2_000_000  # words that TER's exact search may compare for one pair of texts: a second or two
_QUICK_TRIES = 2000  # moves that are tried after that


def rouge_l(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The mean F-score of the longest common subsequence. Precision and recall each take their best reference."""
    beta = 1.2  # COCO's weight of recall against precision
    scores = []
    for hypothesis, group in zip(hypotheses, references):
        guess = ptb_tokens(hypothesis)
        precisions = []
        recalls = []
        for reference in group:
            truth = ptb_tokens(reference)
            shared = _longest_common_subsequence(guess, truth)
            precisions.append(shared / max(1, len(guess)))
            recalls.append(shared / max(1, len(truth)))
        precision = max(precisions)
        recall = max(recalls)
        if recall:
            scores.append((1 + beta**2) * precision * recall / (recall + beta**2 * precision))
        else:
            scores.append(0.0)
    return fmean(scores)


def _longest_common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    row = [0] * (len(b) + 1)  # row[j] is the answer for b[:j] and the words of a so far
    for word in a:
        above = row
        row = [0]
        for j, other in enumerate(b):
            if word == other:
                row.append(above[j] + 1)
            else:
                row.append(max(row[j], above[j + 1]))
    return row[-1]


def ter(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Translation edit rate, as WebNLG's scorer has it through pyter: the mean of each hypothesis's lowest rate."""
    lowest = []
    for hypothesis, group in zip(hypotheses, references):
        truths = [spaced(reference).split() for reference in set(group)]
        rates = [_edit_rate(spaced(hypothesis).split(), truth) for truth in truths if truth]
        lowest.append(min(rates, default=1.0))
    return fmean(lowest)


def _edit_rate(guess: list[str], truth: list[str]) -> float:
    """Edits for each word of the truth. The phrase whose move saves the most edits is moved first, at a cost of 1.

    That search grows with the fourth power of the length, so beyond some 150 words a quicker one finishes it.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(truth):
        places[word] = places.get(word, 0) | (1 << place)

    moves = 0
    distance = _edit_distance(guess, places, len(truth))
    in_truth = Counter(truth)
    words_compared_for_a_move = len(guess) * sum(in_truth[word] for word in guess)
    while (moves + 1) * words_compared_for_a_move <= _EXACT_SEARCH:
        options = []
        for moved in _after_one_move(guess, truth):
            saved = distance - _edit_distance(moved, places, len(truth))
            if saved > 0:
                options.append((saved, moved))
        if not options:
            return (moves + distance) / len(truth)
        saved, guess = max(options)
        distance -= saved
        moves += 1
    return (moves + _edits_with_longest_moves(guess, truth, places)) / len(truth)


def _edits_with_longest_moves(guess: list[str], truth: list[str], places: dict[str, int]) -> int:
    """Each shared phrase is tried once, the longest first, and is moved if that saves more than it costs."""
    order = list(range(len(guess)))  # of the guess's words, by their first places
    moves = 0
    distance = _edit_distance(guess, places, len(truth))
    for start, goal, length in heapq.nlargest(_QUICK_TRIES, _shared_phrases(guess, truth), key=_promise):
        phrase = list(range(start, start + length))
        place = order.index(start)
        if order[place : place + length] != phrase:  # an earlier move has torn it
            continue
        rest = order[:place] + order[place + length :]
        moved = rest[:goal] + phrase + rest[goal:]
        after = _edit_distance([guess[number] for number in moved], places, len(truth))
        if after + 1 < distance:
            order = moved
            distance = after
            moves += 1
    return moves + distance


def _shared_phrases(guess: list[str], truth: list[str]) -> Iterator[tuple[int, int, int]]:
    """(its place in the guess, its place in the truth, its length) for each phrase that cannot be made longer."""
    goals: dict[str, list[int]] = {}
    for goal, word in enumerate(truth):
        goals.setdefault(word, []).append(goal)
    lengths_after: dict[int, int] = {}  # of the phrases that begin at the next word of the guess, by goal
    for start in reversed(range(len(guess))):
        lengths_after = {goal: 1 + lengths_after.get(goal + 1, 0) for goal in goals.get(guess[start], [])}
        for goal, length in lengths_after.items():
            if start == 0 or goal == 0 or guess[start - 1] != truth[goal - 1]:
                yield start, goal, length


def _promise(phrase: tuple[int, int, int]) -> tuple[int, int]:
    """Longer phrases are tried first and, among equally long ones, those that have less far to go."""
    start, goal, length = phrase
    return length, -abs(start - goal)


def _after_one_move(guess: list[str], truth: list[str]) -> Iterator[list[str]]:
    """Every way to move a phrase of the guess to the place where the truth has it."""
    for start, goal in itertools.product(range(len(guess)), range(len(truth))):
        if start != goal and guess[start] == truth[goal]:
            end = start + len(os.path.commonprefix([guess[start:], truth[goal:]]))
            rest = guess[:start] + guess[end:]
            yield rest[:goal] + guess[start:end] + rest[goal:]


def _edit_distance(guess: Sequence[str], places: dict[str, int], truth_length: int) -> int:
    """Levenshtein distance by Myers' bit vectors. Bit j of places[word] is set if that word is the truth's j-th.

    The usual table has a row for each word of the truth and a column for each word of the guess. Neighbouring cells
    differ by at most 1, so two integers hold a whole column: where it rises going down, and where it falls.
    """
    last_row = 1 << (truth_length - 1)
    rises_down = -1  # every bit: the first column is 0, 1, 2, ...
    falls_down = 0
    distance = truth_length
    for word in guess:
        matches = places.get(word, 0) | falls_down
        equals_diagonal = (((matches & rises_down) + rises_down) ^ rises_down) | matches
        rises_across = falls_down | ~(equals_diagonal | rises_down)  # from the last column to this one
        falls_across = rises_down & equals_diagonal
        if rises_across & last_row:
            distance += 1
        elif falls_across & last_row:
            distance -= 1
        rises_above = (rises_across << 1) | 1  # the first row is 0, 1, 2, ... too
        rises_down = (falls_across << 1) | ~(equals_diagonal | rises_above)
        falls_down = rises_above & equals_diagonal
    return distance


# ---------------------------------------------------------------------------------------------------------------------
# CIDEr-D, and COCO's table of caption scores

_CIDER_ORDERS = range(1, 5)
_CIDER_SIGMA = 6  # words: the width of the Gaussian penalty on a difference in length


def document_frequency(groups: Sequence[Sequence[Sequence[str]]]) -> Counter[Gram]:
    """For each n-gram, the number of groups of tokenized references that have it."""
    frequency: Counter[Gram] = Counter()
    for truths in groups:
        in_group: set[Gram] = set()
        for truth in truths:
            for n in _CIDER_ORDERS:
                in_group.update(ngrams(truth, n))
        frequency.update(in_group)
    return frequency


def cider(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: Callable[[str], list[str]] = ptb_tokens,
    known: tuple[Mapping[Gram, float], float] | None = None,
) -> list[float]:
    """CIDEr-D of each hypothesis, from 0 to 10.

    `known` is a corpus's document frequencies and its number of documents. By default the references are the corpus.
    """
    guesses = [tokenize(hypothesis) for hypothesis in hypotheses]
    groups = [list(map(tokenize, group)) for group in references]
    frequency, documents = known or (document_frequency(groups), len(groups))

    def tf_idf(words: list[str], n: int) -> dict[Gram, float]:
        weights = {}
        for gram, count in ngrams(words, n).items():
            weights[gram] = count * math.log(documents / max(1, frequency.get(gram, 0)))
        return weights

    longest = max((len(truth) for truths in groups for truth in truths), default=0)
    orders = _CIDER_ORDERS if known else _orders(max(_CIDER_ORDERS), longest)
    scores = []
    for guess, truths in zip(guesses, groups):
        guess_weights = {n: tf_idf(guess, n) for n in orders}
        similarities = []
        for truth in truths:
            gap = len(guess) - len(truth)
            penalty = math.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))
            for n in orders:
                truth_weights = tf_idf(truth, n)
                if any(truth_weights.values()):
                    similarity = _clipped_cosine(guess_weights[n], truth_weights)
                else:  # every document has these n-grams, as when there is only one
                    similarity = _clipped_cosine(ngrams(guess, n), ngrams(truth, n))
                similarities.append(similarity * penalty)
        scores.append(10 * sum(similarities) / len(similarities))
    return scores


def _clipped_cosine(guess: Mapping[Gram, float], truth: Mapping[Gram, float]) -> float:
    """The guess's weights are clipped to the truth's, so that repeating a good phrase earns nothing."""
    norm = math.hypot(*guess.values()) * math.hypot(*truth.values())
    if not norm:
        return 0.0
    products = [min(weight, truth[gram]) * truth[gram] for gram, weight in guess.items() if gram in truth]
    return sum(products) / norm


def coco_bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], order: int = 4) -> float:
    """BLEU as pycocoevalcap has it, in lower case and without punctuation."""

    def plain(sentence: str) -> str:
        return " ".join(ptb_tokens(sentence))

    return bleu(list(map(plain, hypotheses)), [list(map(plain, group)) for group in references], "moses", order)


def coco_scores(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """The caption scores of pycocoevalcap under its names, except METEOR and SPICE, which need Java."""
    scores = {f"Bleu_{order}": coco_bleu(hypotheses, references, order) for order in range(1, 5)}
    scores["ROUGE_L"] = rouge_l(hypotheses, references)
    scores["CIDEr"] = fmean(cider(hypotheses, references))
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Retrieval


def recalls(
    texts_of: np.ndarray, images_of: np.ndarray, image_labels: np.ndarray, text_labels: np.ndarray
) -> dict[str, float]:
    """Recall at 1, 5 and 10 in both directions, in percent. An image and a text match if their labels are equal.

    Row i of `texts_of` numbers the best texts for image i, best first. `images_of` has the best images for each text.
    """
    text_scores = _recalls_of("txt", text_labels[texts_of] == image_labels[:, None])
    image_scores = _recalls_of("img", image_labels[images_of] == text_labels[:, None])
    mean = (text_scores["txt_r_mean"] + image_scores["img_r_mean"]) / 2
    return {**text_scores, **image_scores, "r_mean": mean}


def _recalls_of(side: str, is_match: np.ndarray) -> dict[str, float]:
    """`is_match` has a row for each query and a column for each rank."""
    scores = {}
    for k in (1, 5, 10):
        is_found = is_match[:, :k].any(axis=1)
        scores[f"{side}_r{k}"] = 100 * float(is_found.mean())
    scores[f"{side}_r_mean"] = fmean(scores.values())
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# VQA

_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
NUMBERS["none"] = "0"

# An answer that spells one of these without its apostrophe gets the apostrophe back.
CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't could've might've must've not've should've would've they've we've
    what've where've who've you've he'd how'd it'd someone'd something'd there'd they'd where'd who'd you'd how'll it'll
    somebody'll someone'll something'll they'll what'll who'll why'll you'll he's how's somebody's someone's that's
    there's what's when's where's who's why's there're they're what're why're you're ma'am o'clock y'all 'twas
"""
APOSTROPHES = {word.replace("'", ""): word for word in CONTRACTIONS.split()}


def _without_punctuation(answer: str) -> str:
    """A mark becomes a space. It is deleted if the answer has that mark beside a space, or a number like 1,000."""
    has_thousands = re.search(r"\d,\d", answer)
    result = answer
    for mark in ';/[]"{}()=+\\_-><@`,?!':
        is_deleted = has_thousands or f"{mark} " in answer or f" {mark}" in answer
        result = result.replace(mark, "" if is_deleted else " ")
    return re.sub(r"\.(?!\d)", "", result)  # a decimal point stays


def normalise_answer(answer: str) -> str:
    """In lower case, without punctuation or articles, with digits for small numbers and with apostrophes restored."""
    answer = re.sub(r"[\n\t]", " ", answer).strip()
    words = _without_punctuation(answer).lower().split()
    words = [word for word in words if word not in ("a", "an", "the")]
    words = [NUMBERS.get(word, word) for word in words]
    return " ".join(APOSTROPHES.get(word, word) for word in words)


def folded(text: str) -> str:
    """Without the differences that mean nothing in any language: case, spacing, and how an accent is stored."""
    return " ".join(spaced(text.casefold()).split())


def _comparable(answer: str) -> str:
    """`normalise_answer` for any script. An answer such as "A" or "+", of which that leaves nothing, stays."""
    answer = answer.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    answer = "".join(" " if _is_foreign_punctuation(character) else character for character in answer)
    return folded(normalise_answer(answer) or answer.replace(".", ""))


def _is_like_vqas_own(answers: Sequence[str]) -> bool:
    """Ten answers in the form that the official scorer relies on: English in lower case, with digits, no articles."""
    joined = "\n".join(answers)
    needs_normalising = re.search(rf"[A-Z]|\b(a|an|the) |\b({'|'.join(_NUMBER_WORDS)})\b", joined)
    return len(answers) == 10 and joined.isascii() and not needs_normalising


def vqa_accuracy(prediction: str, answers: Sequence[str], official: bool = False) -> float:
    """From 0 to 1: the mean, leaving out each human answer in turn, of min(1, matches among the rest / 3).

    Where the rest are fewer than 3, all of them are enough. A single answer only has to be matched.

    Both sides are normalised, as in OpenFlamingo's evaluation. The `official` scorer only takes the punctuation out
    of the human answers, and leaves them untouched if they all agree; it is followed for answers like VQA's own.
    """
    if official and _is_like_vqas_own(answers):
        guess = normalise_answer(prediction)
        all_agree = len(set(answers)) == 1
        truths = [answer if all_agree else _without_punctuation(answer) for answer in answers]
    else:
        guess = _comparable(prediction)
        truths = [_comparable(answer) for answer in answers]

    matches = truths.count(guess)
    enough = min(3, len(truths) - 1)
    if not enough:
        return float(matches)
    credits = []
    for left_out in truths:
        among_the_rest = matches - 1 if left_out == guess else matches
        credits.append(min(1.0, among_the_rest / enough))
    return sum(credits) / len(credits)
