"""A detector that heeds the phrase, and that can find nothing: --query_words and --absent_phrases."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, Job, assert_resumes_exactly, demo, evaluation

import train_flamingo as flamingo
from data.batching.order import Tally
from data.errors import UserError
from data.flamingo.streams import open_training
from data.formats import images
from data.formats.shards import write_shards
from data.grounded import absent, evals
from data.grounded.batches import lay_out
from data.grounded.demo import DEMO as WORLD
from data.grounded.demo import write_demo

GROUNDED = RECIPES["grounded"]
TOP, BOTTOM = [0.25, 0.0, 0.75, 0.45], [0.25, 0.55, 0.75, 1.0]


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not WORLD.exists():
        write_demo()


def build(flags=""):
    cfg = flamingo.parse_config(f"--arch grounded --preset pointing --precision fp32 {flags}".split())
    return flamingo.build_model(cfg, flamingo.find_start(cfg))[0].eval(), cfg


@torch.no_grad()
def test_a_query_gets_its_own_phrase_alone_in_training_and_in_decoding():
    model, cfg = build()
    told = []
    model.detector.register_forward_pre_hook(lambda _, inputs: told.append(inputs[1]))
    image = images.read(f"{WORLD}/images/00000.png")
    phrases = [{"span": [2, 12], "boxes": [TOP]}, {"span": [21, 32], "boxes": [BOTTOM]}]
    draws = iter([0.9, 0.0])  # the words and then the box; the box and then the words
    writer = model.builder(cfg, [], training=True).writer
    text = "a red circle above a blue square"
    sample = writer.caption(text, {"phrases": phrases}, flamingo.squash(image, 32), lambda: next(draws))
    batch = lay_out([[sample, sample]], 32, 16, 1, True)
    patches = model.see(batch.images)
    h = model.hidden(batch, patches)
    model.detect(batch, patches, h)

    words = model.embed(torch.tensor(model.vocabulary.plain(" red circle"))).sum(0)
    visual, previsual = (h[queries.places] for queries in batch.queries)
    torch.testing.assert_close(told[0], torch.cat([visual + F.layer_norm(words, words.shape), previsual]))

    reading = flamingo.Reading(model, image)
    reading.read(model.vocabulary.plain("a"))
    reading.locate(" red circle")
    flamingo.converse(model, image, model.vocabulary.parse_phrases("a [red circle]", has_image=True), max_new=0)
    torch.testing.assert_close(torch.cat(told[1:]), told[0][[0, 0]], atol=1e-4, rtol=0)


def test_a_phrase_that_may_mean_something_present_is_not_absent():
    candidates = ["The Red Circle", "circles", "a big red circle", "blue circle", "Blue circle", "the", "dog"]
    assert absent.not_among(candidates, ["a red circle"]) == ["blue circle", "dog"]


def test_a_roll_call_has_the_own_names_with_their_boxes_and_other_records_names_without(tmp_path):
    png = (WORLD / "images" / "00000.png").read_bytes()
    objects = [{"red circle": [TOP], "blue square": [BOTTOM]}, {"blue square": [TOP], "green cross": [BOTTOM]}]
    records = [{"png": png, "json": json.dumps({"objects": named}).encode()} for named in objects * 4]
    write_shards([*records, {"png": png, "json": b"{"}], str(tmp_path / "shards"), 100)
    model, cfg = build(f"--laion_shards {tmp_path}/shards --absent_phrases 1")
    (stream,) = open_training(cfg, flamingo.DATA_STREAMS)
    builder = model.builder(cfg, [stream], training=True)
    marks = model.vocabulary

    missing = set()
    for sample in builder._drawn(stream, range(18), Tally()):
        asked = {}
        for query in sample.queries:
            opening = max(place for place in range(query.place) if sample.ids[place] == marks.object)
            asked[marks.decode(sample.ids[opening + 1 : query.place - 1]).lower()] = query.boxes.astype(float).round(2)
        assert {name: found.tolist() for name, found in asked.items() if len(found)} in objects
        assert set(sample.labels) == {-100}
        missing |= {name for name, found in asked.items() if not len(found)}
    assert missing == {"red circle", "green cross"}
    shown = builder.shown(builder([range(4)])[0]).texts
    assert {name.lower() for text in shown for name in text.split(", ") if name[:3] == "no "} == {
        f"no {name}" for name in missing
    }


def test_a_query_without_a_box_lowers_every_cells_score():
    logits = torch.zeros(1, 16, requires_grad=True)
    predicted = torch.tensor([0.2, 0.2, 0.6, 0.6]).expand(1, 16, 4)
    box_loss, objectness_loss = flamingo.detection_losses(predicted, logits, torch.zeros(1, 1, 4))
    objectness_loss.backward()
    assert box_loss == 0 and (logits.grad > 0).all()


def test_the_benchmark_asks_each_image_for_something_that_it_lacks():
    items = evals.read_refcoco(f"{WORLD}/refcoco.tsv", None)
    for first, second in zip(items[::2], items[1::2]):
        present = {*first.texts, *second.texts, ""}
        assert first.absent not in present and second.absent not in present

    truth = evals.Item([], [], [0, 0, 5, 5])
    right, wrong = np.array([0, 0, 0.5, 0.5]), np.array([0.5, 0.5, 1, 1])
    answers = [
        {"size": (10, 10), "corners": right, "detector_corners": wrong, "absent_is_boxed": True},
        {"size": (10, 10), "corners": right, "detector_corners": right, "absent_is_boxed": False},
        {"size": (10, 10), "corners": right, "detector_corners": wrong},
        {"size": (10, 10), "corners": wrong, "detector_corners": wrong},
    ]
    scores = evals.score_refcoco([truth] * 4, answers)
    assert [scores[f"refcoco_{key}"] for key in ("accuracy", "detector_accuracy", "absent_boxed")] == [75, 25, 50]


def test_it_resumes_exactly_under_fsdp(unbroken):
    flags = "--query_words --absent_phrases 0.5 --parallel fsdp"
    assert_resumes_exactly(GROUNDED, unbroken(GROUNDED, flags, 2), flags, ranks=2)


def test_the_flags_need_a_query_after_the_phrase(tmp_path):
    with pytest.raises(UserError, match="--query_words needs a query after the phrase"):
        build("--no_visual")
    flags = f"--absent_phrases 0.5 --instruct --laion_shards {WORLD}/conversations/train --val_laion_shards="
    demo(GROUNDED, tmp_path, flags).refuses("--absent_phrases", "conversations")


@pytest.mark.slow
def test_the_detector_alone_learns_to_point(tmp_path):
    Job("train_flamingo", "--arch", "grounded", "--preset", "pointing", "--out_dir", tmp_path).wait(1200).succeeds()
    scores = evaluation(tmp_path)
    assert scores["refcoco_detector_accuracy"] >= 90 and scores["refcoco_absent_boxed"] < 10
