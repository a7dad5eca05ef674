"""Conversations as a stream: what the model is shown, mixing, the exam, and asking as in training."""

import json
from statistics import fmean

import answering
import harness
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Job, column, evaluation, rows
from test_flamingo import RECIPE, demo, tiny_lm, world  # noqa: F401
from test_own_files import opened, photos, rows_of, write  # noqa: F401

import train_flamingo as flamingo
from data.batching import sources
from data.errors import UserError
from data.flamingo import prompts, questions
from data.flamingo.demo import DEMO
from data.formats.shards import write_shards

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHARDS = DEMO / "shards"


def messages(*texts, system=""):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def llava(*texts):
    return [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]


@pytest.fixture(scope="module")
def chat_lm(tmp_path_factory):
    """The flags of a tiny Llama whose tokenizer has a chat template."""
    folder = tmp_path_factory.mktemp("chat_lm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO / "lm")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ["--lm_path", folder]


@pytest.fixture(scope="module")
def talks(photos, tmp_path_factory):  # noqa: F811
    """A file of conversations with one image, two and none, whose first answers depend on the image."""
    folder, scenes = photos
    names = [str(folder / name) for name in scenes]
    table = []
    for name, scene in zip(names, scenes.values()):
        table.append({"image": name, "conversations": llava("<image>\nabove?", scene.top.colour, "below?", "a")})
    table[3] = {"image": names[3:5], "conversations": llava("<image>above?", "red", "<image>below?", "a")}
    table[4] = {"conversations": llava("below?", "a")}
    return write(tmp_path_factory.mktemp("talks") / "talks.jsonl", table)


def shown(tmp_path, row, *flags, suffix=".jsonl"):
    """(a row as the model sees it, its batch)."""
    builder, _ = opened("--train_data", write(tmp_path / f"row{suffix}", [row]), "--flip=false", *flags)
    batch, _ = builder([range(1)])
    return builder.shown(batch).example, batch


# What the model sees


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    "columns",
    [
        {"question": "Why?", "answer": "So."},
        {"question": "<image>\nWhy?", "answers": ["No.", "So.", "So."]},
        {"conversations": llava("<image>\nWhy?", "So.")},
        {"messages": messages("Why?", "So.")},
        {"messages": messages([{"type": "image"}, {"type": "text", "text": "Why?"}], "So.")},
    ],
)
def test_every_layout_gives_the_same_tokens(photos, tmp_path, columns, suffix):  # noqa: F811
    if suffix == ".csv":
        columns = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in columns.items()}
    example, _ = shown(tmp_path, {"image": str(photos[0] / "00.png"), **columns}, suffix=suffix)
    assert example == "User: <image>Why?\\nAssistant:[[ So.<|endofchunk|>]]"


def test_each_image_is_seen_from_its_place_on(photos, tmp_path):  # noqa: F811
    images = [str(photos[0] / name) for name in ("00.png", "01.png", "02.png")]
    row = {"images": images, "messages": messages("Is <image> like <image>?", "No.", "<image>", "Yes.", system="Be.")}
    example, batch = shown(tmp_path, row)
    assert example == (
        "System: Be.\\nUser: Is<image>like<image>?\\nAssistant:[[ No.<|endofchunk|>]]\\n"
        "User: <image>\\nAssistant:[[ Yes.<|endofchunk|>]]"
    )
    for number, image in enumerate(images):
        _, alone = shown(tmp_path, {"image": image, "question": "Why?", "answer": "So."})
        assert torch.equal(batch.images[number], alone.images[0])
    _, cut = shown(tmp_path, row, "--chat_max_tokens", int(batch.predictors[0]) + 2)
    assert len(cut.images) == 2 and len(cut.targets) == 1


def test_special_token_text_stays_text(photos, tmp_path, chat_lm):  # noqa: F811
    row = {"image": str(photos[0] / "00.png"), "question": "Is <image> a <|im_end|>?", "answer": "<|endofchunk|> é"}
    for flags in (chat_lm, ["--chat_template", "vqa"]):
        builder, _ = opened("--train_data", write(tmp_path / "row.jsonl", [row]), *flags)
        batch, _ = builder([range(1)])
        vocabulary = builder.reader.vocabulary
        assert row["question"] in vocabulary.decode(batch.ids[0].tolist())  # which leaves special tokens out
        assert vocabulary.decode(batch.targets.tolist()) == row["answer"]


def test_the_format_is_the_language_models_unless_another_is_named(photos, tmp_path, chat_lm):  # noqa: F811
    row = {"image": str(photos[0] / "00.png"), "messages": messages("Why?", "So.", "And?", "No.")}
    (tmp_path / "mine.jinja").write_text(
        CHATML.replace("message.role", "message.role[0]").replace("assistant\n", "a\n")
    )
    expected = {
        "": "<|im_start|>user\\n<image>Why?<|im_end|>\\n<|im_start|>assistant\\n[[So.<|im_end|>]]\\n<|im_start|>user",
        "plain": "User: <image>Why?\\nAssistant:[[ So.<|endofchunk|>]]\\nUser: And?",
        "vqa": "<image>Question:Why? Short answer:[[So.<|endofchunk|>]]Question:And? Short answer:[[No.",
        tmp_path / "mine.jinja": "<|im_start|>u\\n<image>Why?<|im_end|>\\n<|im_start|>a\\n[[So.<|im_end|>]]",
    }
    for template, start in expected.items():
        assert shown(tmp_path, row, *chat_lm, f"--chat_template={template}")[0].startswith(start)
    with pytest.raises(UserError, match="no special token.*--chat_template plain"):
        shown(tmp_path, row, "--chat_template", "{{ messages }}")


def assert_starts_as_transformers(tmp_path, lm_flags):
    """With closed gates and fresh adapters, on text alone and over the pretrained tokens."""
    chat = messages("Où est le café ?", "Là-bas, 左边.", "Sure?", "Yes.", system="Be brief.")
    table = write(tmp_path / "text.jsonl", [{"messages": chat}])
    cfg = flamingo.parse_config(
        list(map(str, ["--preset", "demo", "--out_dir", tmp_path, "--train_data", table, "--lora", *lm_flags]))
    )
    streams, _, _ = flamingo.open_data(cfg, training=True)
    model, _ = flamingo.build_model(cfg, flamingo.common.Start())
    batch, _ = model.builder(cfg, streams, training=True)([range(1)])

    tokenizer = transformers.AutoTokenizer.from_pretrained(lm_flags[1])
    lm = transformers.AutoModelForCausalLM.from_pretrained(lm_flags[1], dtype=torch.float32)
    lm.resize_token_embeddings(cfg.vocab_size, mean_resizing=False)
    head = lm.get_output_embeddings().weight.data
    head[len(tokenizer) :] = head[: len(tokenizer)].mean(0)
    ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])  # less the last newline
    surprises = F.cross_entropy(lm(ids[None, :-1]).logits[0].double(), ids[1:], reduction="none")
    expected = 0.0
    for end in (3, 5):
        asked = tokenizer.apply_chat_template(chat[: end - 1], add_generation_prompt=True)["input_ids"]
        answered = tokenizer.apply_chat_template(chat[:end])["input_ids"][:-1]
        expected += surprises[len(asked) - 1 : len(answered) - 1].sum()
    torch.testing.assert_close(model(batch)[0], expected.float())

    cfg.num_beams, cfg.max_new_tokens, cfg.precision = 1, 12, "fp32"
    answerer = flamingo.answerer_for(model.eval(), cfg, torch.device("cpu"))
    (record,) = sources.of_items([{"messages": chat[:4]}], prompts.WANTED)
    with torch.no_grad():
        (row,) = answerer.answer(answerer.collate([answerer.read(record)]))
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    said = lm.generate(torch.tensor([asked]), max_new_tokens=12, do_sample=False, eos_token_id=end, pad_token_id=end)
    assert row["prediction"] == tokenizer.decode(said[0, len(asked) :], skip_special_tokens=True).strip() != ""


def test_the_first_loss_and_text_are_those_of_transformers(tmp_path, chat_lm):
    assert_starts_as_transformers(tmp_path, chat_lm)


@pytest.mark.thorough
@pytest.mark.hub("HuggingFaceTB/SmolLM2-135M-Instruct")
def test_the_first_loss_and_text_are_those_of_a_real_chat_model(tmp_path):
    flags = ["--lm_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--cross_attn_every_n_layers", 15]
    assert_starts_as_transformers(tmp_path, flags)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"image": "00.png", "conversations": llava("<image><image>Why?", "So.")}, "line 1.* 2 <image> for 1 images"),
        ({"picture": "00.png", "conversations": llava("<image>Why?", "So.")}, "line 1.* 1 <image> for 0 images"),
        ({"image": "00.png", "conversations": llava("Why?")}, "line 1.* no question with an answer"),
        ({"picture": "00.png", "question": "Why?", "answer": "So."}, "no field file_name or image.*--image_column"),
    ],
)
def test_a_faulty_row_is_named(photos, tmp_path, columns, words):  # noqa: F811
    with pytest.raises(UserError, match=words):
        shown(tmp_path, columns, "--image_root", photos[0])


def test_shards_hold_the_same_conversations(photos, tmp_path):  # noqa: F811
    images = [photos[0] / f"{number:02d}.png" for number in range(11)]
    row = {"messages": messages("Why?", "So.")}
    members = {f"{number}.png": image.read_bytes() for number, image in enumerate(images)}
    write_shards([{**members, "json": json.dumps(row).encode()}], str(tmp_path / "shards"), 10)
    builder, _ = opened("--chat_shards", tmp_path / "shards", "--laion_shards=", "--mmc4_shards=", "--flip=false")
    batch, _ = builder([range(1)])
    _, expected = shown(tmp_path, {"images": list(map(str, images)), **row})
    assert torch.equal(batch.ids, expected.ids) and torch.equal(batch.images, expected.images)
    builder, _ = opened("--train_data", tmp_path / "shards")
    with pytest.raises(UserError, match="--chat_shards"):
        builder([range(1)])


# Mixing


def test_conversations_mix_with_the_other_streams_at_any_world_size_and_resume(talks, unbroken, tmp_path):
    flags = f"--chat_data {talks} --val_chat_data {talks} --batch_size_chat 32 --loss_multiplier_chat 0.5"
    flags += " --eval_every 0 --eval_samples 4 --eval_captions="
    one, sharded = tmp_path / "one", tmp_path / "sharded"
    assert "had no effect" not in demo(one, flags).succeeds().output
    first, reference = rows(one)[0], rows(unbroken(RECIPE))[0]
    assert first["loss"] == pytest.approx(0.5 * first["loss_chat"] + reference["loss_laion"] + reference["loss_mmc4"])

    flags += " --parallel fsdp --gradient_accumulation_steps 2"
    demo(sharded, flags, ranks=2).succeeds()
    assert column(sharded) == pytest.approx(column(one), abs=1e-4)
    assert evaluation(sharded) == pytest.approx(evaluation(one), abs=1e-4)
    harness.assert_resumes_exactly(RECIPE, sharded, flags, ranks=2)
    demo(sharded, f"{flags} --chat_template vqa").refuses("--chat_template was 'plain'")
    other = write(tmp_path / "other.jsonl", answering.read(talks)[1:])
    demo(sharded, f"{flags} --chat_data {other}").refuses("--chat_data was")


def test_each_stream_takes_one_flag(talks, photos, tmp_path):  # noqa: F811
    captions = write(tmp_path / "captions.csv", rows_of(photos, "captions"))
    shards = SHARDS / "captions" / "train"
    for flags, names in [
        (["--train_data", talks, "--laion_shards", shards, "--val_fraction", 0.3], ["chat", "laion"]),
        (["--train_data", captions, "--chat_data", talks, "--val_fraction", 0.3], ["laion", "chat"]),
    ]:
        builder, exams = opened(*flags)
        assert [stream.name for stream in builder.streams] == names and "chat" in [exam.name for exam in exams]
    with pytest.raises(UserError, match="--train_data and --chat_data both name the conversations"):
        opened("--train_data", talks, "--chat_data", talks)
    with pytest.raises(UserError, match="--train_data and --laion_shards both name the images with captions"):
        opened("--train_data", captions, "--laion_shards", shards)
    with pytest.raises(UserError, match="--chat_data: .*answer/answers"):
        opened("--chat_data", captions)


def test_a_rank_with_text_alone_keeps_step_while_everything_trains(photos, tmp_path):  # noqa: F811
    table = [{"image": str(photos[0] / "00.png"), "messages": messages("a?", "red")}, {"messages": messages("a", "a")}]
    data = write(tmp_path / "two.jsonl", table)
    flags = [*tiny_lm(tmp_path, "qwen2"), "--train_data", data, "--global_batch", 2, "--lora", "--unfreeze", "both"]
    for ranks in (1, 2):
        demo(tmp_path / str(ranks), [*flags, "--steps", 3], ranks=ranks).succeeds()
    assert column(tmp_path / "2") == pytest.approx(column(tmp_path / "1"), abs=1e-4)


# Tuning, scores and answers


@pytest.fixture(scope="module")
def tuned(talks, chat_lm, tmp_path_factory):
    """(a run of `instruct` that continues one on captions, its output)."""
    folder = tmp_path_factory.mktemp("tuned")
    demo(folder / "captions", [*chat_lm, "--steps", 1, "--eval_captions="]).succeeds()
    flags = f"--preset instruct --init {folder}/captions --train_data {talks} --val_data {talks} --out_dir {folder}/run"
    flags += " --steps 80 --lr 5e-3 --warmup_steps 2 --max_new_tokens 4 --workers 0 --device cpu"
    return folder / "run", Job(RECIPE.module, *flags.split()).succeeds().output


def test_answers_are_better_with_their_own_images(tuned):
    run, output = tuned
    found = evaluation(run)
    assert found["loss"] == found["loss_chat"] < found["loss_chat_shuffled_images"] - 0.2
    assert found["chat_exact"] > found["chat_exact_shuffled_images"] + 15 and "had no effect" not in output
    for name, key in [("chat", "chat_exact"), ("chat_shuffled_images", "chat_exact_shuffled_images")]:
        said = json.loads((run / "samples" / f"{name}.json").read_text())
        assert len(said) == 17 * 2 + 1
        assert found[key] == pytest.approx(100 * fmean([row["answer"]] == row["references"] for row in said))


def test_an_export_is_asked_as_in_training_and_in_the_exam(tuned, talks, tmp_path):
    run, _ = tuned
    predicted = answering.assert_stands_alone(RECIPE, run, talks, tmp_path)
    assert {row["prediction"] for row in predicted} == {"a"}  # it has stopped at the template's end token
    about = json.loads((tmp_path / "stands alone" / "moved" / "nanorecipes.json").read_text())
    assert about["flags"]["chat_template"] == CHATML and "user\n<image>{question}<|im_end|>" in about["prompt_format"]

    said = json.loads((run / "samples" / "chat.json").read_text())
    examined = {row["question_id"]: row["answer"] for row in said if row["question"] == "above?"}
    image = answering.read(talks)[0]["image"]
    model = flamingo.from_pretrained(run, "cpu")
    inputs = [{"image": image, "question": "above?"}, {"image": None, "question": "below?"}, {"question": "below?"}]
    first, blind, misnamed = model.predict(inputs)
    assert first["prediction"] == examined[f"{talks}, line 1"] and blind["prediction"] == "a"
    assert "no image" in misnamed["error"]
    flags = [
        "--mode",
        "sample",
        "--init",
        run,
        "--out_dir",
        tmp_path / "sample",
        "--images",
        image,
        "--prompt",
        "above?",
    ]
    assert (
        flamingo.sample(flamingo.parse_config([*map(str, flags), "--precision=fp32"]), torch.device("cpu"))
        == first["prediction"]
    )


def test_the_vqa_benchmark_is_asked_in_the_template_too(tuned, tmp_path):
    model = flamingo.from_pretrained(tuned[0], "cpu")
    vocabulary = model.model.vocabulary
    shown_item, query = (flamingo.evals.Item(number, f"{number}.png", ["So."], "Why?") for number in (1, 2))
    task = prompts.Prompter.of(model.config, flamingo.model_input(model.model)).tasks["vqa"]
    ids, urls, _ = task.prompt(vocabulary, query, [shown_item], with_images=True, limit=200)
    asking = "<|im_start|>user\n<image>Why?<|im_end|>\n<|im_start|>assistant\n"
    assert vocabulary.tokenizer.decode(ids) == f"{asking}So.<|im_end|>\n{asking}" and urls == ["1.png", "2.png"]


def test_a_shuffled_image_is_another_picture_although_rows_share_theirs(photos, tmp_path):  # noqa: F811
    table = write(tmp_path / "questions.csv", rows_of(photos, "questions")[:3] * 4)
    _, (own, shuffled) = opened("--train_data", table, "--val_data", table)
    assert len(own.entries) == 12 and own.entries == shuffled.entries
    assert all(own.record(entry).images != shuffled.record(entry).images for entry in own.entries)
    assert questions.is_exact("the Two men", ["one", "2 men."]) and not questions.is_exact("men", ["2 men."])


def test_instruct_needs_a_model_and_its_cost_is_that_of_conversations(talks, tmp_path):
    with pytest.raises(UserError, match="--init"):
        flamingo.parse_config(["--preset", "instruct", "--out_dir", str(tmp_path), "--train_data", str(talks)])
    flags = ["--dry_run", "--train_data", talks, "--lora", "--unfreeze", "vision", "--chat_max_tokens", 40]
    cfg = flamingo.parse_config(list(map(str, ["--preset", "demo", "--out_dir", tmp_path, *flags])))
    (batch,) = flamingo.rehearsal(cfg).passes
    assert batch.names == ("chat",) and batch.ids.numel() == 16 * 39
