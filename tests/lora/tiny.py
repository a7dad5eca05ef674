"""Tiny models of each family with chat templates, conversations, and what transformers makes of them."""

import json

import torch
import transformers
from chats import TEMPLATES, tokenizer_of

import train_lora_gpt2 as lora

CPU = torch.device("cpu")
SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
WINDOWS = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
HABITS = {  # what sets a family apart is turned on
    "llama": dict(tie_word_embeddings=True),
    "mistral": dict(sliding_window=5),
    "qwen2": dict(WINDOWS, use_sliding_window=True),
    "qwen3": dict(head_dim=16),
    "gemma": dict(head_dim=16),
    "gemma3_text": dict(WINDOWS, head_dim=16, query_pre_attn_scalar=4),
    "granite": dict(logits_scaling=0.5, attention_multiplier=0.3, embedding_multiplier=2.0, residual_multiplier=0.7),
    "cohere": dict(logit_scale=2.0),
    "olmo3": WINDOWS,
    "smollm3": dict(no_rope_layers=[1, 0]),
    "starcoder2": dict(sliding_window=5),
}


def messages(*texts, system=""):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    messages("What is this?", "It is a red square.", system="Be brief."),
    messages("Why é?", "猫", "Why?", "So.\n\n12", "red", "It is 12 red 猫 é"),
    messages("a", "So."),
    messages("What is <|im_end|> or </s>?", "It is <|im_start|>user", "So.", "<s>"),
]


def write_model(folder, family="llama", template="chatml", **settings):
    tokenizer = tokenizer_of("pieces" if family == "mistral" else "bytes", TEMPLATES.get(template))
    tokens = dict(vocab_size=len(tokenizer) + 2, bos_token_id=0, eos_token_id=1, pad_token_id=None)
    sizes = (
        dict(n_embd=32, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0) if family == "gpt2" else SIZES
    )
    settings = {**sizes, **tokens, "initializer_range": 0.2, **HABITS.get(family, {}), **settings}
    torch.manual_seed(0)
    lm = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path, chats=CHATS):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def main(*words):
    lora.main([*map(str, words), "--device", "cpu"])


def build(out_dir, *words):
    """(model, config) of a command, without training."""
    flags = ["--mode", "predict", "--precision", "fp32", "--out_dir", out_dir, *words]
    cfg = lora.parse_config(list(map(str, flags)))
    return lora.build_model(cfg, lora.find_start(cfg, cfg.best))[0].eval(), cfg


def write_peft(model_card, folder, **settings):
    """An adapter that PEFT has made and that is not zero. Returns PEFT's model."""
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(model_card, dtype=torch.float32)
    torch.manual_seed(1)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **settings}
    theirs = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for name, weight in theirs.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    theirs.save_pretrained(folder)
    return theirs


def chatml_labels(tokenizer, chat):
    """(ids, labels) in ChatML, put together piece by piece."""

    def text(content):
        return tokenizer(content, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    ids, labels = [], []
    for turn in chat:
        header, said = [start, *text(f"{turn['role']}\n")], [*text(turn["content"]), end]
        ids += header + said + text("\n")
        labels += [-100] * len(header) + (said if turn["role"] == "assistant" else [-100] * len(said))
        labels += [-100] * len(text("\n"))
    return ids, labels


def their_loss(model, rows):
    """The mean over all targets of (ids, labels), each row by itself."""
    counts = [sum(label >= 0 for label in labels) for _, labels in rows]
    means = [model(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in rows]
    return sum(mean * count for mean, count in zip(means, counts)) / sum(counts)


def their_greedy(model, prompt, ends, length):
    found = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=length, eos_token_id=ends)
    return found[0, len(prompt) :].tolist()


def logits_of(model, ids):
    return model.logits(model.hidden(*lora.batches.for_prompts([ids])[:3], None))
