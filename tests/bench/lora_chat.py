"""A whole update of --preset chat beside transformers with PEFT, and beside TRL's SFTTrainer.

    .venv/bin/python tests/bench/lora_chat.py --data alpaca.json [--case peft trl trl_rows] [--precision bf16]

SmolLM2-135M with rank 16 on all projections, on shuffled batches of 8 rows. No side recomputes its activations.
Without --data, random rows of Alpaca's lengths stand in. tests/run.sh installs PEFT, but not TRL:

    .venv/bin/pip install --target /tmp/trl --no-deps trl datasets dill multiprocess pandas rich xxhash
    export PYTHONPATH=/tmp/trl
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
from data.formats import weights
from data.lora import batches, encoders


def configure(args, *flags):
    settings = [f"--model_card={args.model}", f"--train_data={args.data or 'unused'}", f"--precision={args.precision}"]
    return lora.parse_config(["--preset=chat", f"--out_dir={args.folder}", "--keep_fp32=none", *settings, *flags])


def base_model(args, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    torch.backends.cuda.matmul.allow_tf32 = True  # as on our side
    return weights.pretrained(AutoModelForCausalLM, args.model).to(dtype)


def write_adapter(args):
    """One that is not zero, which every side reads."""
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base_model(args), settings)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(f"{args.folder}/peft")


def draw_batches(args):
    """Rows of (ids, the mask of their targets)."""
    count = args.batch * (args.rounds + 1)
    if args.data:
        cfg = configure(args)
        table = batches.open_table(cfg, "train_data", encoders.encoder_for(cfg))
        rows = [(table.row(number)[0], table.is_target(number)) for number in subset(table.count, count)]
    else:
        rng = np.random.RandomState(0)
        lengths = 30 + rng.exponential(150, count).clip(5, 600).astype(int)
        rows = [(rng.randint(3, 30000, length), np.arange(length) >= 30) for length in lengths]
    return list(loader.chunks(rows, args.batch))


def ours(args, updates):
    cfg = configure(args, f"--init={args.folder}/peft")
    with common.processes(args.device) as device:
        model, _ = lora.build_model(cfg, lora.find_start(cfg, False))
        common.place(model, model.blocks(), cfg, device)
    optimizer, progress = lora.make_optimizer(model, cfg), common.Progress()

    def update(number):
        batch = loader.to_device(batches.for_loss(updates[number], cfg.seq_len, "clm", grouped=True), device)
        terms = steps.backward(model, [batch], precision=cfg.precision)
        return [steps.step(optimizer, progress, terms, cfg.lr, cfg.lr, cfg.clip)["loss"]]

    return update


def peer_model(args):
    from peft import PeftModel

    common.keep_freed_memory()  # as on our side
    base = base_model(args, common.DTYPES[args.precision])
    return PeftModel.from_pretrained(base, f"{args.folder}/peft", is_trainable=True).to(args.device).train()


def labelled(row):
    ids, is_target = row
    return {"input_ids": ids.tolist(), "labels": np.where(is_target, ids, -100).tolist()}


def finish(model, optimizer):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def padded(args, updates):
    model = peer_model(args)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)

    def update(number):
        rows = [labelled(row) for row in updates[number]]
        batch = {  # no mask: right padding needs none
            name: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, pad).to(args.device)
            for name, pad in [("input_ids", 0), ("labels", -100)]
        }
        with common.autocast(args.precision, torch.device(args.device)):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        finish(model, optimizer)
        return [loss.item()]

    return update


def trl(args, updates, rows_in_a_pass):
    """The trainer's own collator, step and optimizer, without its loop's logging."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        f"{args.folder}/trl",
        padding_free=rows_in_a_pass > 1,
        per_device_train_batch_size=rows_in_a_pass,
        gradient_accumulation_steps=args.batch // rows_in_a_pass,
        gradient_checkpointing=False,
        bf16=args.precision == "bf16",
        use_cpu=args.device == "cpu",
        learning_rate=2e-4,
        max_length=None,
        report_to=[],
    )
    rows = Dataset.from_list([labelled(row) for rows in updates for row in rows])
    trainer = SFTTrainer(peer_model(args), settings, train_dataset=rows)
    trainer.create_optimizer()
    model = trainer.accelerator.prepare(trainer.model)

    def update(number):
        parts = loader.chunks([labelled(row) for row in updates[number]], rows_in_a_pass)
        trainer.current_gradient_accumulation_steps = len(parts)
        passes, targets = trainer.get_batch_samples(map(trainer.data_collator, parts), len(parts), settings.device)
        loss = sum(trainer.training_step(model, batch, targets) for batch in passes)
        finish(model, trainer.optimizer)
        return [loss.item()]

    return update


def main():
    parser = compare.parser(__doc__)
    parser.add_argument("--data", default="", help="anything that --train_data takes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--case", choices=["peft", "trl", "trl_rows"], nargs="+", default=["peft", "trl", "trl_rows"])
    args = parser.parse_args()
    peers = {
        "peft": ("peft", "PEFT, padded per batch", padded),
        "trl": ("trl", "TRL, padding-free", functools.partial(trl, rows_in_a_pass=args.batch)),
        "trl_rows": ("trl", "TRL, a row in a pass", functools.partial(trl, rows_in_a_pass=1)),
    }
    with tempfile.TemporaryDirectory() as args.folder:
        write_adapter(args)
        updates = draw_batches(args)
        lengths = [len(ids) for rows in updates for ids, _ in rows]
        print(f"rows of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average")
        for package, name, peer in map(peers.get, args.case):
            if not importlib.util.find_spec(package):
                print(f"{package} is not installed; see --help")
                continue
            sides = {
                "nanorecipes": functools.partial(ours, args, updates),
                name: functools.partial(peer, args, updates),
            }
            tolerance = 1e-4 if args.precision == "fp32" else 1e-2  # bf16 has three digits
            compare.compare(f"LoRA on {args.model}, {args.precision}", sides, args.device, args.rounds, tolerance)


if __name__ == "__main__":
    main()
