"""Right answers score in any script, other towers are refused, and a run that cannot learn says so."""

import json
import unicodedata
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

import train_xvlm as recipe
from data import scores
from data.batching.packing import Ragged
from data.errors import UserError
from data.xvlm import evals, towers
from data.xvlm.batches import Stream
from data.xvlm.watch import Watch
from data.xvlm.wordpieces import Vocabulary, clean_caption

CAPTIONS = [
    ["A man's T-shirt is 50% red.", "Two dogs sit on the left side."],
    ["Un élève va à l'école.", "Deux cafés sont déjà prêts."],
    ["Чёрный кот спит на диване.", "Мой друг едет домой сегодня."],
    ["一只黑猫睡在沙发上。", "三个学生骑车去学校。"],
    ["黒いねこがソファで寝ている。", "学生たちはバスに乗る。"],
    ["검은 고양이가 소파에서 잔다", "학생 세 명이 학교에 간다"],
    ["แมวดำนอนบนโซฟาที่บ้าน", "นักเรียนขี่จักรยาน"],
]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """An uncased BERT's, which spells every word."""
    folder = tmp_path_factory.mktemp("bert")
    everything = "".join(caption for pair in CAPTIONS for caption in pair)
    letters = sorted(set(unicodedata.normalize("NFD", everything.lower())) - {" "})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    return Vocabulary(AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("captions", CAPTIONS, ids=range(len(CAPTIONS)))
def test_a_caption_that_is_said_as_it_was_taught_gets_the_full_score_and_reward(vocabulary, captions):
    said = [vocabulary.decode(vocabulary.encode(clean_caption(caption))) for caption in captions]
    references = [[caption] for caption in captions]
    found = scores.coco_scores(*evals.comparable_captions(said, references, vocabulary, official=False))
    assert [found["Bleu_4"], found["ROUGE_L"], found["CIDEr"]] == pytest.approx([1, 1, 10])

    entries = [{"idx": number, "references": group} for number, group in enumerate(references)]
    reward = evals.open_reward("", entries, vocabulary.respell)
    assert reward(said, [[vocabulary.respell(clean_caption(c))] for c in captions]) == pytest.approx([10, 10])


def test_official_scores_take_english_as_it_is(vocabulary):
    texts = ["a mans t shirt is 50 % red"], [CAPTIONS[0]]
    assert evals.comparable_captions(*texts, vocabulary, official=True) == texts


def test_text_that_the_tokenizer_cannot_write_is_not_matched_by_silence(vocabulary):
    found = scores.coco_scores(*evals.comparable_captions([""], [["γάτα στον καναπέ"]], vocabulary, official=False))
    assert found["ROUGE_L"] == 0


@pytest.mark.parametrize("answer", ["Two", ["Two"], ["two", "Two"], ["two"] * 10])
def test_a_right_answer_gets_full_credit(answer):
    assert evals.answer_credit("two", answer) == 1
    assert evals.answer_credit("three", answer) == 0


def test_answers_that_the_model_may_not_say_are_named(vocabulary, capsys):
    splits = {"val": SimpleNamespace(entries=[{"caption": CAPTIONS[3], "answer": "Red"}])}
    evals.warn_of_unlisted_answers(["red"], splits)
    evals.warn_of_caption_lengths(SimpleNamespace(prompt="", min_length=5, max_length=20), vocabulary, splits)
    assert not capsys.readouterr().out
    evals.warn_of_unlisted_answers(["blue"], splits)
    evals.warn_of_caption_lengths(SimpleNamespace(prompt="", min_length=5, max_length=8), vocabulary, splits)
    said = capsys.readouterr().out
    assert "--answer_list" in said and "--max_length 8" in said


@pytest.mark.parametrize(
    ("reader", "careful", "text", "named"),
    [
        ("pair", True, "on the left", "give --flip=false"),
        ("expression_with_box", False, "on the left", "--careful_hflip"),
        ("expression_with_box", True, "on the left", ""),
        ("question", False, "on the left", ""),
        ("pair", False, "two dogs", ""),
        ("pair", False, "γάτα στον καναπέ", "--text_encoder"),
    ],
)
def test_texts_that_cannot_be_learnt_are_warned_of(vocabulary, capsys, reader, careful, text, named):
    watch = Watch(SimpleNamespace(flip=True, careful_hflip=careful), vocabulary, [Stream("train_file", reader)])
    watch.read(0, [SimpleNamespace(text=Ragged.of([[vocabulary.cls, *vocabulary.encode(text)]] * 4))])
    said = capsys.readouterr().out
    assert named in said if named else not said


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"architecture": "swinv2_base_window8_256"}, "swinv2"),
        ({"architecture": "convnext_base"}, "convnext"),
        ({"model_type": "dinov2"}, "dinov2"),
        ({"model_type": "swin", "hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_a_vision_tower_of_another_kind_is_refused(stated, named):
    with pytest.raises(UserError, match=named):
        towers.vision_spec("swin", "", stated, offline=True)


def test_a_text_encoder_with_another_activation_is_refused():
    with pytest.raises(UserError, match="hidden_act"):
        towers.text_spec("", {"hidden_act": "relu"}, use_roberta=False, offline=True)


def test_a_chained_task_reports_only_the_flags_that_no_stage_used(tmp_path, capsys):
    (tmp_path / "second.yaml").write_text("lr: 0.001\n")
    used = f"--task nlvr --steps 1 --domain_steps 1 --config_finetune {tmp_path}/second.yaml --eval_samples 4"
    used += f" --domain_file {recipe.demo.DEMO}/images.jsonl --warmup_steps 0 --global_batch 8"
    recipe.main(f"--preset demo --device cpu --out_dir {tmp_path}/run {used} --prompt a --num_beams 2".split())
    assert "note: --prompt, --num_beams had no effect" in capsys.readouterr().out
