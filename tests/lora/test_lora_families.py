"""Other models than GPT-2, beside transformers with PEFT; and PEFT's adapters, both ways."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from harness import column
from tiny import CHATS, CPU, build, main, write_model, write_peft

import train_lora_gpt2 as lora
from data.errors import UserError
from data.lora import batches, encoders, families

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = list(range(7, 30))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_loss_gradients_and_greedy_texts_equal_those_of_peft(tmp_path, family):
    theirs = write_peft(write_model(tmp_path / "model", family), tmp_path / "peft")
    ours, cfg = build(tmp_path, "--init", tmp_path / "peft", "--eval_len", 12, "--seq_len", 256)
    cfg.train_data = str(tiny.write_chats(tmp_path / "chats.jsonl"))
    encoder = encoders.encoder_for(cfg)
    builder = batches.builder(cfg, ours.config.vocab_size, batches.open_table(cfg, "train_data", encoder), False)
    batch, _ = builder(range(len(CHATS)))
    assert len(batch.rows) > 1

    rows = [(builder.table.row(number)[0], builder.table.is_target(number)) for number in range(len(CHATS))]
    expected = tiny.their_loss(theirs, [(ids.tolist(), np.where(mask, ids, -100).tolist()) for ids, mask in rows])
    loss = ours(batch) / len(batch.targets)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    gradients = ([p.grad for p in model.parameters() if p.requires_grad] for model in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)

    prompts = [ids[: mask.argmax()].tolist() for ids, mask in rows]
    texts = [tiny.their_greedy(theirs, prompt, ours.ends, 12) for prompt in prompts]
    assert lora.generate_all(ours, prompts, cfg, CPU) == texts


def first_loss(tmp_path, chats, *flags):
    data = tiny.write_chats(tmp_path / "chats.jsonl", chats)
    sizes = ["--steps", 1, "--global_batch", len(chats), "--train_batch_size", 3, "--seq_len", 256, "--eval_len", 16]
    main("--preset", "chat", "--train_data", data, "--out_dir", tmp_path / "run", "--lr", 0, *sizes, *flags)
    return column(tmp_path / "run")[0]


@pytest.mark.parametrize("card", ["tiny", pytest.param(SMOL, marks=[pytest.mark.hub(SMOL), pytest.mark.thorough])])
def test_a_command_has_the_first_loss_and_the_texts_of_peft(llama, tmp_path, card):
    card = llama if card == "tiny" else card
    theirs = write_peft(card, tmp_path / "peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(card)
    chats = [chat if chat[0]["role"] == "system" else [CHATS[0][0], *chat] for chat in CHATS]
    with torch.no_grad():
        expected = tiny.their_loss(theirs, [tiny.chatml_labels(tokenizer, chat) for chat in chats])
    assert first_loss(tmp_path, chats, "--init", tmp_path / "peft") == pytest.approx(float(expected), abs=1e-4)

    model = lora.from_pretrained(tmp_path / "run", "cpu")
    for chat, row in zip(CHATS[:3], model.predict([{"messages": chat} for chat in CHATS[:3]])):
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
        ids = tiny.their_greedy(theirs, prompt, model.model.ends, 16)
        assert row["prediction"] == tokenizer.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["mistral", "gpt_neox"])
@torch.no_grad()
def test_beams_with_a_cache_equal_beams_without(tmp_path, family):
    from test_lora import plain_search

    model, cfg = build(tmp_path, "--model_card", write_model(tmp_path / "model", family), "--beam", 3, "--eval_len", 9)
    cfg.eos_token_id = [0, *model.ends]
    prompts = [IDS[:2], IDS[3:11]]
    assert lora.beam_search(model, prompts, cfg, CPU) == [plain_search(model, ids, cfg) for ids in prompts]


# PEFT's adapters

UNEVEN = dict(use_rslora=True, rank_pattern={"up_proj": 5, r"1\.self_attn.q_proj": 1}, alpha_pattern={"[qk]_proj": 11})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", UNEVEN),
        ("llama", dict(target_modules=["v_proj", "fc1"], layers_to_transform=[1])),
        ("qwen2", dict(target_modules=r".*0\.mlp\.(up|down)_proj")),
        ("gpt_neox", dict(target_modules=None)),
        ("gpt2", dict(target_modules=["c_attn", "mlp.c_proj"], use_rslora=True, rank_pattern={"c_proj": 2})),
    ],
)
@torch.no_grad()
def test_an_adapter_keeps_its_logits_from_peft_to_us_and_back(tmp_path, family, settings):
    theirs = write_peft(write_model(tmp_path / "model", family), tmp_path / "peft", **settings)
    expected = theirs(torch.tensor([IDS])).logits[0]
    main("--mode", "export", "--init", tmp_path / "peft" / "adapter_model.safetensors", "--out_dir", tmp_path)
    export = tmp_path / "export"
    for init in (tmp_path / "peft", export, export / "adapter"):
        torch.testing.assert_close(tiny.logits_of(build(tmp_path, "--init", init)[0], IDS), expected)
    for loader, name in [(peft.AutoPeftModelForCausalLM, "adapter"), (transformers.AutoModelForCausalLM, "merged")]:
        logits = loader.from_pretrained(export / name)(torch.tensor([IDS])).logits[0]
        torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_peft_reads_a_run_with_rslora_and_b_learns_faster(tmp_path, family):
    card = write_model(tmp_path / "model", family)
    flags = f"--model_card {card} --lora_targets --lora_dim 4 --lora_alpha 6 --rslora --lr 1e-2 --warmup_steps 0"
    first_loss(tmp_path, CHATS, *flags.split(), "--lora_b_lr_ratio", 8)
    main("--mode", "export", "--out_dir", tmp_path / "run")
    ours, _ = build(tmp_path / "run")
    layers = [layer for layer in ours.modules() if hasattr(layer, "lora_B")]
    assert len(layers) == {"llama": 4, "gpt2": 2}[family] and {layer.scale for layer in layers} == {3.0}
    assert layers[0].lora_B.abs().max().item() == pytest.approx(8e-2, rel=1e-3)  # Adam's first step is the rate
    adapter = tmp_path / "run" / "export" / "adapter"
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(torch.tensor([IDS])).logits[0]
    read_back, cfg = build(tmp_path, "--init", adapter)
    assert encoders.takes_pairs(cfg) == (family == "gpt2")
    for model in (ours, read_back):
        torch.testing.assert_close(tiny.logits_of(model, IDS), theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(use_dora=True), "use_dora True"),
        (dict(init_lora_weights="olora"), "init_lora_weights 'olora'"),
        (dict(bias="all"), "bias 'all'"),
        (dict(modules_to_save=["norm"]), "model.norm.weight"),
        (dict(target_modules=["q_proj", "lm_head"]), "lm_head.lora_A"),
    ],
)
def test_what_cannot_be_honoured_is_named(llama, tmp_path, settings, words):
    write_peft(llama, tmp_path / "peft", **settings)
    with pytest.raises(UserError, match=f"--init: .*cannot honour .*{words}"):
        build(tmp_path, "--init", tmp_path / "peft")


def test_an_adapter_brings_its_settings_and_they_are_not_overruled_in_silence(llama, tmp_path):
    write_peft(llama, tmp_path / "peft")
    (tmp_path / "peft" / "chat_template.jinja").write_text(tiny.TEMPLATES["brackets"])
    _, cfg = build(tmp_path, "--preset", "chat", "--init", tmp_path / "peft")
    assert (cfg.model_card, cfg.lora_dim, cfg.chat_template) == (str(llama), 3, tiny.TEMPLATES["brackets"])
    with pytest.raises(UserError, match="has --lora_alpha 5.0, not 7.0"):
        build(tmp_path, "--init", tmp_path / "peft", "--lora_alpha", 7)
    file = tmp_path / "peft" / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "base_model_name_or_path": "/gone"}))
    with pytest.raises(UserError, match="/gone, is not here; give --model_card"):
        build(tmp_path, "--init", tmp_path / "peft")


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("gemma2", "", "type gemma2; this recipe takes gpt2, .*llama"),
        ("llama", "--lora_dim 2 --lora_targets q_proj,c_attn", "ends in c_attn; choose from q_proj, .* or all"),
        ("llama", "--lora_dim 2 --lora_ranks up_proj=4", "--lora_ranks: .*choose from q_proj, v_proj$"),
        ("llama", "--seq_len 9999", "2048 positions"),
        ("llama", "--chat_template plane", "--chat_template cannot be 'plane'"),
        ("llama", "--top_p 0.5 --beam 2", "give --beam 1"),
    ],
)
def test_wrong_models_and_flags(tmp_path, family, flags, words):
    with pytest.raises(UserError, match=words):
        build(tmp_path, "--model_card", write_model(tmp_path / "model", family), *flags.split())
