"""Chat models: their data, sampling, the chat in the terminal, and the promises that every run keeps."""

import functools
import io
import json
import shutil
from dataclasses import replace

import answering
import pretend_cuda
import pytest
import tiny
import torch
import transformers
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, evaluation
from tiny import CHATS, CPU, build, main, messages, write_model

import train_lora_gpt2 as lora
from data.errors import UserError
from data.lora import batches, encoders


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def chat_recipe(llama, tmp_path_factory):
    """The demo's settings, with a Llama and conversations."""
    more = [messages("red " * n, "So. " * (n % 5 + 1)) for n in range(1, 14)]
    data = tiny.write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", CHATS + more)
    flags = f"--model_card {llama} --train_data {data} --val_data {data} --lora_targets all --lora_dim 3 --seq_len 128"
    return replace(RECIPES["lora"], flags=f"{RECIPES['lora'].flags} {flags} --lora_alpha 6 --lora_b_lr_ratio 2")


# Data


def learnt(card, path, *flags):
    """Each row as text, with its targets in [[ ]]."""
    cfg = lora.parse_config(list(map(str, ["--model_card", card, "--dry_run", "--train_data", path, *flags])))
    encoder = encoders.encoder_for(cfg)
    table = batches.open_table(cfg, "train_data", encoder)
    rows = [zip(table.row(number)[0], table.is_target(number)) for number in range(table.count)]
    tokens = [[(encoder.tokenizer.decode(token), is_target) for token, is_target in row] for row in rows]
    return ["".join(f"[[{text}]]" if mark else text for text, mark in row).replace("]][[", "") for row in tokens]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": messages("Why?\n\nred", "So.", system="Be brief.")},
        {
            "Conversations": [{"from": "human", "value": "Why?\n\nred"}, {"from": "gpt", "value": "So."}],
            "system": "Be brief.",
        },
        {"instruction": "Why?", "input": "red", "output": "So.", "system": "Be brief."},
        {"instruction": "Why?", "context": "red", "response": "So.", "system_prompt": "Be brief."},
        {"prompt": messages("Why?\n\nred", system="Be brief."), "completion": "So."},
    ],
)
def test_every_layout_gives_the_same_row(llama, tmp_path, monkeypatch, row):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps([row]), "utf-16")
    asked = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?\n\nred<|im_end|>\n<|im_start|>assistant\n"
    assert learnt(llama, "rows.json") == [f"{asked}[[So.<|im_end|>]]"]
    plain = "System: Be brief.\nUser: Why?\n\nred\nAssistant:[[ So.</s>]]"
    assert learnt(llama, "rows.json", "--chat_template", "plain") == [plain]


def test_plain_text_a_template_of_ones_own_and_what_a_template_drops(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("So. It is </s>\n")
    assert learnt(llama, "book.txt") == ["So[[. It is </s></s>]]"]
    tiny.write_chats(tmp_path / "chats.jsonl", [CHATS[2], messages("a", "<think>12</think>So.", "b", "red", "c")])
    (tmp_path / "mine.jinja").write_text(tiny.TEMPLATES["brackets"])
    assert learnt(llama, "chats.jsonl", "--chat_template", "mine.jinja")[1].endswith(
        " </s>]][INST] b [/INST][[ red </s>]]"
    )
    learnt(llama, "chats.jsonl", "--chat_template", tiny.TEMPLATES["thinking"])
    assert "leaves out text of 1 of 2 rows, such as line 2" in capsys.readouterr().out

    tiny.write_chats(tmp_path / "chats.jsonl", [CHATS[2], messages("a") + CHATS[2]])
    with pytest.raises(UserError, match="chats.jsonl, line 2: the chat template refuses"):
        learnt(llama, "chats.jsonl", "--chat_template", tiny.TEMPLATES["strict"])


def test_the_check_of_precision_takes_a_few_tokens_however_long_the_rows_are(llama, tmp_path):
    _, cfg = build(tmp_path, "--model_card", llama, "--seq_len", 2048)
    cfg.train_data = str(tiny.write_chats(tmp_path / "chats.jsonl", [messages("red " * 500, "So. " * 500)]))
    table = batches.open_table(cfg, "train_data", encoders.encoder_for(cfg))
    batch = batches.builder(cfg, 999, table, training=True).first_rows()
    assert len(batch.ids) <= 4 * batches.TRIAL_TOKENS and len(batch.targets) >= len(batch.ids) / 2


# Sampling


@pytest.mark.parametrize(
    "settings", [dict(temperature=0.7), dict(top_k=3), dict(top_p=0.8), dict(temperature=2.0, top_p=0.6, top_k=5)]
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(settings):
    cfg = lora.Config(**settings)
    logits = torch.tensor([[0.0, 2.0, -1.0, 1.5, 0.5, -torch.inf, 1.0, -3.0]])
    warpers = [
        transformers.TemperatureLogitsWarper(cfg.temperature or 1.0),
        transformers.TopKLogitsWarper(cfg.top_k or 99),
        transformers.TopPLogitsWarper(cfg.top_p),
    ]
    chances = transformers.LogitsProcessorList(warpers)(None, logits).softmax(1)[0]
    drawn = lora.draw(logits.log_softmax(1).expand(8000, -1), [torch.Generator().manual_seed(0)] * 8000, cfg)
    shares = drawn.exp().mean(0)
    torch.testing.assert_close(shares, chances, atol=0.02, rtol=0)
    assert not shares[chances == 0].any()


def test_a_drawn_text_depends_on_its_seed_and_not_on_its_batch(llama, tmp_path):
    model, cfg = build(tmp_path, "--model_card", llama, "--eval_len", 12, "--top_p", 0.9, "--eos_token_id", *range(40))
    prompts = [list(range(50, 52 + number)) for number in range(5)]
    texts = lora.generate_all(model, prompts, cfg, CPU)
    assert len(set(map(len, texts))) > 1
    assert lora.generate_all(model, prompts[::-1], replace(cfg, batch_size=2), CPU) == texts[::-1]
    assert lora.generate_all(model, prompts, replace(cfg, seed=1), CPU) != texts
    greedy = lora.generate_all(model, prompts, replace(cfg, temperature=0), CPU)
    assert lora.generate_all(model, prompts, replace(cfg, top_k=1), CPU) == greedy != texts


def test_sample_without_a_prompt_is_a_chat_that_remembers(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\nred\n\nred\n"))
    main("--mode", "sample", "--model_card", llama, "--eval_len", 6, "--system", "Be brief.", "--out_dir", tmp_path)
    said = capsys.readouterr().out

    def answer(*texts):
        (ids,) = lora.generate_all(model, [model_prompt(messages(*texts, system="Be brief."))], cfg, CPU)
        return tokenizer.decode(ids, skip_special_tokens=True).strip()

    def model_prompt(chat):
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    model, cfg = build(tmp_path, "--model_card", llama, "--eval_len", 6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    answers = [answer("Why?"), answer("Why?", answer("Why?"), "red"), answer("red")]
    assert said.endswith("\n".join(answers) + "\n") and answers[1] != answers[2]


# Runs


def test_a_run_is_the_same_under_fsdp_with_accumulation_and_recomputation_and_resumes(chat_recipe, unbroken, tmp_path):
    flags = "--parallel fsdp --train_batch_size 4 --gradient_checkpointing"
    demo(chat_recipe, tmp_path / "run", flags, ranks=2).succeeds()
    assert column(tmp_path / "run") == pytest.approx(column(unbroken(chat_recipe)), abs=1e-4)
    assert evaluation(tmp_path / "run") == pytest.approx(evaluation(unbroken(chat_recipe)), rel=1e-4)
    assert_resumes_exactly(chat_recipe, tmp_path / "run", flags, ranks=2)
    demo(chat_recipe, tmp_path / "run", "--lora_targets q_proj").refuses("--lora_targets was ['all']")


@pytest.mark.thorough
def test_a_models_own_dropout_resumes_exactly_under_ddp_in_bf16(chat_recipe, tmp_path):
    card = write_model(tmp_path / "model", "gpt_neox", attention_dropout=0.2, hidden_dropout=0.2)
    flags = f"--model_card {card} --lora_dropout 0.1 --precision bf16"
    assert "bf16 follows fp32" in demo(chat_recipe, tmp_path / "run", flags, ranks=2).succeeds().output
    assert_resumes_exactly(chat_recipe, tmp_path / "run", flags, ranks=2)


@pytest.mark.parametrize("flags", ["", pytest.param("--lora_dim 0 --lr 1e-3", marks=pytest.mark.thorough)])
def test_an_export_stands_alone_and_transformers_gives_its_texts(chat_recipe, unbroken, llama, tmp_path, flags):
    run = unbroken(chat_recipe, f"{flags} --chat_template plain" if flags else "")
    inputs = tiny.write_chats(tmp_path / "inputs.jsonl", CHATS[:3])
    rows = answering.assert_stands_alone(chat_recipe, run, inputs, tmp_path, "--beam 1", settings={"beam": 1})
    generate = transformers.pipeline(
        "text-generation", str(tmp_path / "stands alone" / "moved" / "merged"), device="cpu"
    )
    theirs = [generate(chat[:-1], return_full_text=False)[0]["generated_text"].strip() for chat in CHATS[:3]]
    assert [row["prediction"] for row in rows] == theirs


@pytest.mark.parametrize("flags", ["", "--lora_dim 0 --lr 1e-3"])
def test_a_run_and_its_export_bring_their_model_to_the_preset(chat_recipe, unbroken, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    run = unbroken(chat_recipe, flags)
    main("--mode", "export", "--init", run, "--out_dir", "mine")
    expected = tiny.logits_of(build(run)[0], [7, 8, 9])
    for init in (run, "mine/export"):
        cfg = lora.parse_config(f"--preset chat --init {init} --train_data unused --out_dir next".split())
        model, _ = lora.build_model(cfg, lora.find_start(cfg, best=False))
        assert cfg.lora_dim == (16 if flags else 3)
        torch.testing.assert_close(tiny.logits_of(model, [7, 8, 9]), expected)


def test_a_dry_run_needs_only_a_config_and_says_that_every_weight_would_train(llama, tmp_path, capsys):
    shutil.copy(llama / "config.json", tmp_path)
    command = [
        "--dry_run",
        "--model_card",
        tmp_path,
        "--out_dir",
        tmp_path / "run",
        "--output",
        tmp_path / "costs.json",
    ]
    size = transformers.AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    for flags, trained in [([], size), (["--lora_dim", 2], 2 * 2 * (32 + 32 + 32 + 16))]:
        main(*command, *flags)
        assert json.loads((tmp_path / "costs.json").read_text())["trained_parameters"] == trained
        assert ("every weight" in capsys.readouterr().out) == (not flags)


def test_on_a_gpu_an_update_waits_once_and_sampling_works(chat_recipe, tmp_path):
    card = write_model(tmp_path / "model", "mistral")
    flags = f"--device cuda --model_card {card} --steps 3 --global_batch 4 --save_every 0 --eval_every 0"
    flags += " --top_p 0.9 --beam 1"
    job = demo(chat_recipe, tmp_path / "run", flags, patch=pretend_cuda.patch(tmp_path / "waits")).succeeds()
    assert "follows fp32" in job.output and "1 x cuda in bf16" in job.output
    assert [line.partition(": ")[0] for line in pretend_cuda.waits_of_updates(tmp_path / "waits")[-1]] == [
        "common.py:agree"
    ]
    Job(
        chat_recipe.module, *f"--mode sample --device cuda --out_dir {tmp_path}/run".split(), patch=pretend_cuda.patch()
    ).succeeds()


def compile_without_code_or_many_graphs():
    torch.compile = functools.partial(torch.compile, backend="eager")
    torch._dynamo.config.fail_on_recompile_limit_hit = True


@pytest.mark.thorough
def test_rows_of_mixed_lengths_are_not_compiled_again_and_again(chat_recipe, unbroken, tmp_path):
    demo(chat_recipe, tmp_path, "--compile", patch=compile_without_code_or_many_graphs).succeeds()
    assert column(tmp_path) == pytest.approx(column(unbroken(chat_recipe)), abs=1e-4)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_losses(chat_recipe, unbroken, tmp_path):
    demo(chat_recipe, tmp_path, "--compile --gradient_checkpointing", ranks=2).succeeds()
    assert column(tmp_path) == pytest.approx(column(unbroken(chat_recipe)), abs=1e-4)
