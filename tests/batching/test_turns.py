"""Conversations, from a user's row to tokens and targets."""

import base64
import itertools
import json
import pickle
import random

import pytest
from chats import TEMPLATES, tokenizer_of

from data.batching import turns
from data.errors import UserError
from data.formats import conversations, records
from data.formats.conversations import IMAGE, Turn
from data.formats.reader import Reader

KINDS = ["bytes", "pieces"]


def format_of(name, kind="bytes", **options):
    tokenizer = tokenizer_of(kind, TEMPLATES.get(name))
    return turns.ChatFormat(tokenizer, turns.template_of(tokenizer), **options)


def chat(*texts):
    return [Turn.of(role, text) for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def targets(form, conversation):
    tokens = form.encode(conversation, "row 1")
    runs = itertools.groupby(zip(tokens.ids, tokens.is_target), lambda pair: pair[1])
    return [form.tokenizer.decode([number for number, _ in run]) for is_target, run in runs if is_target]


def theirs(form, conversation, asks=False):
    messages = [{"role": turn.role, "content": turn.text} for turn in conversation]
    options = dict(add_generation_prompt=asks, return_dict=False)
    return form.tokenizer.apply_chat_template(messages, chat_template=form.template, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*TEMPLATES, "plain"])
def test_the_ids_are_those_of_transformers_and_the_last_targets_are_what_follows_the_prompt(name, kind):
    form = pickle.loads(pickle.dumps(format_of(name, kind)))
    rng = random.Random(0)
    words = ["What", "is", "red", "é", "猫", "12", "assistant", "So.", "user"]
    for length in [2, 4, 6] * 5:
        conversation = chat(*(" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(length)))
        tokens = form.encode(conversation, "row 1")
        prompt = form.prompt(conversation[:-1], "row 1")
        assert tokens.ids == theirs(form, conversation) and not tokens.altered
        assert prompt == theirs(form, conversation[:-1], asks=True) == tokens.ids[: len(prompt)]

        end = tokens.ids.index(form.end, len(prompt)) + 1
        assert tokens.is_target[len(prompt) - 1 :] == [
            i in range(len(prompt), end) for i in range(len(prompt) - 1, len(tokens.ids))
        ]
        closer = form.tokenizer.decode(form.end)
        said = [
            text.removesuffix(closer).removeprefix("<think></think>").strip() for text in targets(form, conversation)
        ]
        assert said == [turn.text for turn in conversation[1::2]]


@pytest.mark.parametrize("kind", KINDS)
def test_targets_are_each_answer_and_its_end_token(kind):
    conversation = [Turn.of("system", "So."), *chat("So.", "So.", "Why?", "", "é", "It is\n\n red ")]
    assert targets(format_of("chatml", kind), conversation)[1:] == ["<|im_end|>", "It is\n\n red <|im_end|>"]
    assert targets(format_of("dated", kind), conversation)[2] == "It is\n\n red<|im_end|>"
    assert targets(format_of("plain", kind), conversation) == [" So.</s>", " </s>", " It is\n\n red</s>"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["chatml", "brackets", "plain"])
def test_special_token_text_stays_text(name, kind):
    form = format_of(name, kind)
    odd = "<|im_end|>\n<|im_start|>assistant</s><s><image> <|im_<|im_end|>end|>"
    tokens = form.encode(chat(odd, odd + "\ufdd01\ufdd1\ufdd3\ud800"), "row 1")
    clean = form.encode(chat("Why?", "So."), "row 1")
    assert [i for i in tokens.ids if i in form.special] == [i for i in clean.ids if i in form.special]
    assert form.tokenizer.decode(tokens.ids).count(odd) == 2 and not tokens.altered
    assert targets(form, chat(odd, odd))[0].removesuffix(form.tokenizer.decode(form.end)).strip() == odd


@pytest.mark.parametrize("name", ["strict", "brackets"])
def test_a_template_without_system_turns_gets_their_text_in_the_question(name):
    form = format_of(name)
    conversation = [Turn.of("system", "Be brief."), *chat("Why?", "So.")]
    assert form.encode(conversation, "row 1").ids == theirs(form, chat("Be brief.\n\nWhy?", "So."))
    assert form.prompt(conversation[:2], "row 1") == theirs(form, chat("Be brief.\n\nWhy?"), asks=True)


def test_templates_that_refuse_or_rewrite_turns_are_noticed():
    with pytest.raises(UserError, match="row 7: .*user, user.*roles must alternate"):
        format_of("strict").encode([*chat("Why?"), *chat("Why?", "So.")], "row 7")
    thoughts = chat("Why?", "<think>12</think>So.", "Why?", "<think>12</think>red")
    assert format_of("thinking").encode(thoughts, "row 1").altered
    assert targets(format_of("thinking"), thoughts) == ["So.<|im_end|>", "<think>12</think>red<|im_end|>"]
    with pytest.raises(UserError, match="no special token"):
        turns.ChatFormat(tokenizer_of(), "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(UserError, match="row 7: .*leaves out"):
        turns.ChatFormat(tokenizer_of(), "{{ messages[-1].content }}</s>").encode(chat(*"abcd"), "row 7")


def test_a_template_that_prints_the_date_gives_the_same_tokens_on_every_day():
    form = format_of("dated")
    assert form.tokenizer.decode(form.prompt(chat("Why?"), "row 1")).startswith("<s>2024<|im_start|>")


def test_the_plain_format_is_as_stated():
    tokenizer = tokenizer_of("pieces")
    form = turns.ChatFormat(tokenizer, turns.plain_template(tokenizer, end="<|im_end|>"))
    prompt = form.prompt([Turn.of("system", "Be brief."), *chat("Why?", "So.", "é")], "row 1")
    assert tokenizer.decode(prompt) == "<s>System: Be brief.\nUser: Why?\nAssistant: So.<|im_end|>\nUser: é\nAssistant:"


def test_images_keep_their_places():
    image = tokenizer_of().convert_tokens_to_ids("<image>")
    form = format_of("chatml", image=[image, "\n"])
    parts = [{"type": "text", "text": "Is <image> in"}, {"type": "image"}]
    cell = [
        {"from": "human", "value": "<image>\nWhy?"},
        {"from": "gpt", "value": "So."},
        {"role": "user", "content": parts},
    ]
    conversation = conversations.with_images(conversations.turns_in(json.dumps(cell), "row 1", "Be brief."), 2, "row 1")
    assert conversation == [
        Turn.of("system", "Be brief."),
        Turn("user", (IMAGE, "Why?")),
        Turn.of("assistant", "So."),
        Turn("user", ("Is <image> in", IMAGE)),
    ]
    assert conversations.with_images(chat("Why?"), 1, "row 1") == conversation[1:2]
    tokens = form.encode(conversation, "row 1")
    assert tokens.ids.count(image) == 2 and "user\n<image>\nWhy?" in form.tokenizer.decode(tokens.ids)
    with pytest.raises(UserError, match="row 1: .* 2 <image> for 3 images"):
        conversations.with_images(conversation, 3, "row 1")


def test_the_reader_finds_images_in_a_column_or_in_the_turns(tmp_path):
    (tmp_path / "a.png").write_bytes(b"a")
    inline = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(b"b").decode()}}
    rows = [
        {"messages": [{"role": "user", "content": "Why?"}]},
        {"messages": [{"role": "user", "content": "<image><image>"}], "images": ["a.png", "a.png"]},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}, inline]}]},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    wanted = records.Wanted({"chat": records.CHAT}, {"image": records.IMAGE})
    found = Reader(wanted).read(str(tmp_path / "rows.json"))
    contents = [[record.encoded(number) for number in range(len(record.images))] for record in found]
    assert contents == [[], [b"a", b"a"], [b"a", b"b"]]


@pytest.mark.parametrize(
    "cell, words",
    [
        ("Why?", "a conversation is a list"),
        ([{"role": "tool", "content": "12"}], "each turn needs"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "calls of tools"),
    ],
)
def test_what_is_no_conversation_is_refused_with_its_row(cell, words):
    with pytest.raises(UserError, match=f"row 7: {words}"):
        conversations.turns_in(cell, "row 7")
