import json
from statistics import fmean

import pytest
from harness import fixture

from data import scores
from data.flamingo import evals as fewshot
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
    caption, vqa, classes = (fewshot.Task.of(name, "", items, [], 0, 0) for name in ("caption", "vqa", "class"))
    assert caption.clean('a "big" dog Output:a cat') == "a big dog"
    assert vqa.clean("red, blue") == vqa.clean("red Question:what") == "red"
    perfect = [item.answers[0] for item in classes.items]
    assert classes.score(perfect) == pytest.approx({"class_top1": 100, "class_top1_blind": 200 / 3})
    assert all(caption.items[n] not in caption.demonstrations(n, 2, 0) for n in range(3))
