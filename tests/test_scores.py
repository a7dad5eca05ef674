import json
import math
import random
import time
import unicodedata
from statistics import fmean

import numpy as np
import pytest
from harness import fixture

from data import boxes, scores
from data.flamingo import evals
from data.formats.layouts import Item


@pytest.mark.golden
def test_cider_equals_the_official_scorer():
    case = json.loads(fixture("goldens", "xvlm", "metrics.json").read_text())["cider_d"]
    assert scores.cider(case["hypotheses"], case["references"]) == pytest.approx(case["corpus_scores"], abs=1e-9)
    official = json.loads(fixture("goldens", "lora_gpt2", "scores.json").read_text())
    for case in (official["tokenised"], official["raw_text"]):
        assert fmean(scores.cider(case["hypotheses"], case["references"])) == pytest.approx(case["scores"]["CIDEr"])


def test_cider_ignores_case_and_punctuation():
    references = [["a dog runs on grass"], ["two cats sleep at home"], ["one red bus"]]
    assert scores.cider(["A dog runs, on grass.", "", "green kites"], references) == pytest.approx([10, 0, 0])


def test_scores_of_a_sentence_worked_by_hand():
    hypotheses = ["a b c d e"]
    references = [["a b c d f e"]]
    precisions = 5 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert scores.bleu(hypotheses, references) == pytest.approx(precisions**0.25 * math.exp(1 - 6 / 5))
    assert scores.rouge_l(hypotheses, references) == pytest.approx(2.44 * (5 / 6) / (5 / 6 + 1.44))
    assert scores.ter(hypotheses, references) == pytest.approx(1 / 6)
    assert scores.ter(["c d a b"], [["a b c d"]]) == pytest.approx(1 / 4)  # one move
    assert scores.nist(["a b"], [["a b"]]) == pytest.approx(1)  # a word has one bit, and "b" after "a" has none


def plain_edit_distance(guess, truth):
    row = list(range(len(truth) + 1))
    for word in guess:
        above = row
        row = [above[0] + 1]
        for j, other in enumerate(truth):
            substitution = 0 if word == other else 1
            row.append(min(above[j] + substitution, above[j + 1] + 1, row[j] + 1))
    return row[-1]


def test_without_moves_ter_is_the_edit_distance(monkeypatch):
    monkeypatch.setattr(scores, "_after_one_move", lambda guess, truth: [])
    rng = random.Random(0)
    for _ in range(200):
        guess = rng.choices("abc", k=rng.randint(0, 12))
        truth = rng.choices("abc", k=rng.randint(1, 12))
        assert scores.ter([" ".join(guess)], [[" ".join(truth)]]) == plain_edit_distance(guess, truth) / len(truth)


@pytest.mark.parametrize("count", [0, 1, 40])
def test_suppression_keeps_the_boxes_that_no_better_kept_one_overlaps(count):
    rng = np.random.RandomState(count)
    ranked = rng.uniform(10, 40, (count, 4))
    expected = []
    for number, box in enumerate(ranked):
        if all(boxes.iou(box, ranked[better]) <= 0.45 for better in expected):
            expected.append(number)
    corners = np.array([boxes.to_corners(box, 80, 80) for box in ranked], np.float32).reshape(count, 4)
    assert boxes.suppress(corners, 0.45) == expected


@pytest.mark.parametrize(
    ("prediction", "answer", "matches", "expected"),
    [
        ("red", "red", 0, 0),
        ("red", "red", 1, 0.3),
        ("Two", "2", 2, 0.6),
        ("the dog.", "a dog", 3, 0.9),
        ("dont know", "don't know", 4, 1),
        ("1,000", "1000", 4, 1),
        ("t shirt", "t-shirt", 10, 1),
        ("2.5", "25", 10, 0),
    ],
)
def test_vqa_accuracy(prediction, answer, matches, expected):
    assert scores.vqa_accuracy(prediction, [answer] * matches + ["other"] * (10 - matches)) == pytest.approx(expected)


def test_answers_are_cleaned_and_scored_beside_a_blind_guess():
    items = [Item(i, f"{i}.png", [label]) for i, label in enumerate("aab")]
    caption, vqa, classes = (evals.Task.of(name, "", items, [], 0, 0) for name in ("caption", "vqa", "class"))
    assert caption.clean('a "big" dog Output:a cat') == "a big dog"
    assert vqa.clean("red, blue") == vqa.clean("red Question:what") == "red"
    perfect = [item.answers[0] for item in classes.items]
    assert classes.score(perfect) == pytest.approx({"class_top1": 100, "class_top1_blind": 200 / 3})
    assert all(caption.items[n] not in caption.demonstrations(n, 2, 0) for n in range(3))


CAPTIONS = {
    "chinese": ["一只黑猫睡在沙发上。", "三个学生骑车去学校。"],
    "japanese": ["黒いねこがソファで寝ている。", "学生たちは自転車に乗る。"],
    "thai": ["แมวดำนอนบนโซฟา", "นักเรียนขี่จักรยาน"],
    "hindi": ["काली बिल्ली सोफ़े पर सो रही है।", "तीन छात्र साइकिल चला रहे हैं।"],
    "french": ["Un chat dort près du canapé.", "Trois élèves vont à l'école."],
    "short": ["red cross", "blue circle"],
    "alone": ["a black cat sleeps on the sofa"],
}


@pytest.mark.parametrize("kind", CAPTIONS)
def test_a_right_text_gets_the_full_score(kind):
    references = [[caption] for caption in CAPTIONS[kind]]
    right = [unicodedata.normalize("NFD", caption) for caption in CAPTIONS[kind]]
    assert scores.bleu(right, references) == scores.bleu(right, references, "moses") == pytest.approx(1)
    assert scores.ter(right, references) == 0
    assert scores.nist(right, references) > 1
    found = scores.coco_scores([caption.upper().rstrip("。।.") for caption in right], references)
    assert [found["Bleu_4"], found["ROUGE_L"], found["CIDEr"]] == pytest.approx([1, 1, 10])


def test_a_script_without_spaces_is_scored_by_its_characters():
    references = [[caption] for caption in CAPTIONS["chinese"]]
    nearly = ["一只白猫睡在沙发上。", "两个学生骑车去学校。"]
    assert scores.ter(nearly, references) == pytest.approx(1 / 10)
    assert scores.rouge_l(nearly, references) == pytest.approx(8 / 9)
    assert scores.bleu(nearly, references, order=1) == pytest.approx(9 / 10)


def test_very_short_texts_among_longer_ones_leave_bleu_at_1():
    texts = ["yes", "no", "a dog runs on the grass"]
    assert scores.bleu(texts, [[text] for text in texts]) == pytest.approx(1)


@pytest.mark.parametrize("official", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 10])
def test_a_right_vqa_answer_gets_the_full_score(count, official):
    for guess, answer in [
        ("red", "Red"),
        ("two", "two"),
        ("a dog", "a dog"),
        ("红色。", "红色"),
        ("ÉTÉ", "été"),
        ("a", "A"),
    ]:
        assert scores.vqa_accuracy(guess, [answer] * count, official) == 1
        assert scores.vqa_accuracy("", [answer] * count, official) == 0
        assert scores.vqa_accuracy("blue", [answer] * count, official) == 0


def test_ter_of_a_long_text_is_quick_and_finds_its_moves():
    rng = random.Random(0)
    truth = rng.choices("abcdefgh", k=500)
    moved = truth[:100] + truth[300:360] + truth[100:300] + truth[360:]
    began = time.process_time()
    assert scores.ter([" ".join(moved)], [[" ".join(truth)]]) == 1 / 500
    assert time.process_time() - began < 10
