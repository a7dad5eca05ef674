"""A whole LoRA update beside transformers with PEFT, which tests/run.sh installs, and beam search beside `generate`.

    .venv/bin/python tests/bench/lora.py --data e2e/train.txt [--device cuda]

GPT-2 small in float32 with rank 4, on shuffled batches of 8. Without --data, random rows of E2E's lengths stand in;
without the hub, random weights do.
"""

import functools
import importlib.util
import tempfile

import compare  # first: it puts the repository on the path
import numpy as np
import steps
import torch

import common
import train_lora_gpt2 as lora
from data.batching import loader
from data.batching.order import subset
from data.errors import UserError
from data.formats import weights
from data.lora import batches, original
from data.lora.samples import Source

BATCH, BEAMS, PROMPTS, NEW_TOKENS = 8, 10, 4, 24


def configure(folder, *flags):
    adapter = ["--lora_dim=4", "--lora_alpha=32", "--label_smooth=0.1", "--lr=2e-4", "--correct_bias", "--steps=1"]
    return lora.parse_config(
        [
            f"--model_card={folder}/gpt2",
            f"--out_dir={folder}",
            "--train_data=unused",
            "--precision=fp32",
            *adapter,
            *flags,
        ]
    )


def write_models(folder):
    """GPT-2, and an adapter that is not zero, in the original's layout for us and in PEFT's for the peer."""
    from transformers import GPT2Config, GPT2LMHeadModel

    try:
        config, state = original.read_pretrained("gpt2.sm", offline=False)
        original.write_transformers(f"{folder}/gpt2", state, 0, config, None)
    except UserError as error:
        print(f"{error}\nusing random weights")
        GPT2LMHeadModel(GPT2Config()).save_pretrained(f"{folder}/gpt2")
    model, _ = lora.build_model(configure(folder), common.Start())
    adapter = {name: 0.01 * torch.randn_like(model.get_parameter(name)) for name in model.trained()}
    torch.save(adapter, f"{folder}/adapter.pt")
    original.write_peft(f"{folder}/peft", adapter, f"{folder}/gpt2", 32, 0.0)


def draw_rows(file, count):
    """(ids, context length)."""
    if file:
        table = batches.Table(Source(file), batches.Encoder(original.hub_name("gpt2.sm")))
        return [table.row(i)[:2] for i in subset(table.count, count)]
    rng = np.random.RandomState(0)
    lengths = rng.normal([28.5, 24.8], [7, 8], (count, 2)).clip(5).astype(int)
    return [(rng.randint(0, 50000, context + completion), int(context)) for context, completion in lengths]


def our_model(folder, device, *flags):
    cfg = configure(folder, f"--init={folder}/adapter.pt", *flags)
    with common.processes(device) as device:
        return lora.build_model(cfg, lora.find_start(cfg, False))[0].to(device), cfg, device


def ours(folder, rows, device):
    model, cfg, device = our_model(folder, device)
    optimizer, progress = lora.make_optimizer(model, cfg), common.Progress()

    def update(number):
        batch = loader.to_device(batches.for_loss(rows[number * BATCH :][:BATCH], cfg.seq_len, "clm"), device)
        terms = steps.backward(model, [batch], cfg.label_smooth)
        return [steps.step(optimizer, progress, terms, cfg.lr, cfg.lr)["loss"]]

    return update


def peer_model(folder, device):
    from peft import PeftModel
    from transformers import GPT2LMHeadModel

    torch.backends.cuda.matmul.allow_tf32 = True  # as on our side
    base = weights.pretrained(GPT2LMHeadModel, f"{folder}/gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return PeftModel.from_pretrained(base, f"{folder}/peft", is_trainable=True).to(device)


def peer(folder, rows, device, pad_to=0):
    model = peer_model(folder, device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)

    def update(number):
        chosen = rows[number * BATCH :][:BATCH]
        ids = torch.zeros(BATCH, pad_to or max(len(row) for row, _ in chosen), dtype=torch.int64)
        labels = torch.full_like(ids, -100)
        for i, (row, context) in enumerate(chosen):
            ids[i, : len(row)], labels[i, context - 1 : len(row) - 1] = torch.tensor(row), torch.tensor(row[context:])
        logits = model(input_ids=ids.to(device), use_cache=False).logits  # no mask: right padding needs none
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.to(device).flatten(), label_smoothing=0.1)
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return update


# The two searches have different rules, so only their work can be made equal: both write NEW_TOKENS tokens.


def our_search(folder, rows, device):
    lengths = f"--eval_len={NEW_TOKENS}", f"--min_length={NEW_TOKENS}"
    model, cfg, device = our_model(folder, device, f"--beam={BEAMS}", "--no_repeat_ngram_size=0", *lengths)

    def search(number):
        prompts = [ids[:context].tolist() for ids, context in rows[number * PROMPTS :][:PROMPTS]]
        return [len(ids) for ids in lora.generate_all(model, prompts, cfg, device)]

    return search


def peer_search(folder, rows, device):
    model = peer_model(folder, device).merge_and_unload().eval()

    def search(number):
        prompts = [torch.tensor(ids[:context]) for ids, context in rows[number * PROMPTS :][:PROMPTS]]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(device)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        found = model.generate(
            ids.clamp(min=0), attention_mask=(ids >= 0).long(), num_beams=BEAMS, pad_token_id=0, **lengths
        )
        return [len(row) - ids.shape[1] for row in found]

    return search


def main():
    parser = compare.parser(__doc__)
    parser.add_argument("--data", default="", help="E2E's train.txt")
    parser.add_argument("--case", choices=["update", "512", "beam"], nargs="+", default=["update", "512", "beam"])
    args = parser.parse_args()
    cases = {
        "update": ("an update", ours, "PEFT, padded per batch", peer, args.rounds),
        "512": ("an update", ours, "PEFT, padded to 512", functools.partial(peer, pad_to=512), min(2, args.rounds)),
        "beam": (f"{BEAMS} beams for {PROMPTS} prompts", our_search, "generate", peer_search, min(3, args.rounds)),
    }
    has_peer, rows = importlib.util.find_spec("peft"), draw_rows(args.data, BATCH * (args.rounds + 1))
    if not has_peer:
        print("peft is not installed (tests/run.sh installs it); timing our side alone")
    with tempfile.TemporaryDirectory() as folder:
        write_models(folder)
        for title, our_side, name, their_side, rounds in map(cases.get, args.case):
            sides = {"nanorecipes": our_side, **({name: their_side} if has_peer else {})}
            builders = {name: functools.partial(side, folder, rows, args.device) for name, side in sides.items()}
            compare.compare(f"LoRA, {title}", builders, args.device, rounds)


if __name__ == "__main__":
    main()
