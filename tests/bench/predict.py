"""--mode predict of the LoRA recipe beside transformers' batched `generate`, each from a file to a file.

    .venv/bin/python tests/bench/predict.py [--device cuda] [--batch_size 16] [--prompts 64]

Both load the same export of GPT-2 small, in float32, and search greedily; their texts must be equal. Without the hub,
random weights and a small tokenizer stand in. Loading the model is not timed.
"""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import compare  # first: it puts the repository on the path
import numpy as np
import torch
from lora import write_models

import common
import train_lora_gpt2 as lora
from data import shapes
from data.batching import loader
from data.console import as_library
from data.errors import UserError
from data.lora import batches, original
from data.run import answers

WORDS = "name food area price near river city centre family friendly coffee shop pub French Indian cheap high".split()


def write_export(folder, model_card, new_tokens):
    if not model_card:
        write_models(folder)
        model_card = f"{folder}/gpt2"
        try:
            batches.Encoder(original.hub_name("gpt2.sm")).tokenizer.save_pretrained(model_card)
        except UserError:
            shapes.write_tokenizer(Path(model_card))
    adapter = [f"--init={folder}/adapter.pt", "--lora_alpha=32"] if Path(folder, "adapter.pt").exists() else []
    search = [f"--eval_len={new_tokens}", f"--seq_len={new_tokens + 96}", "--no_repeat_ngram_size=0"]
    lora.main(["--mode=export", f"--model_card={model_card}", f"--out_dir={folder}", *adapter, *search])


def write_prompts(folder, number, count):
    """Of 4 to 30 words, and none twice."""
    chance = np.random.RandomState(number)
    prompts = [" ".join([str(row), *chance.choice(WORDS, chance.randint(3, 30))]) for row in range(count)]
    Path(folder, f"{number}.jsonl").write_text("".join(json.dumps({"context": text}) + "\n" for text in prompts))


def checksums(output):
    texts = [json.loads(line)["prediction"] for line in Path(output).read_text().splitlines()]
    return [zlib.crc32(text.encode()) % 1000 for text in texts]


def ours(folder, device, batch_size):
    model = lora.from_pretrained(f"{folder}/export", device, precision="fp32", batch_size=batch_size)
    cfg = model.config

    def predict(number):
        cfg.inputs, cfg.output = f"{folder}/{number}.jsonl", f"{folder}/ours.jsonl"
        Path(cfg.output).unlink(missing_ok=True)
        with as_library():
            inputs = answers.open_inputs(cfg, model.answerer.wanted, common.on_rank_0)
            answers.predict(cfg, inputs, model.answerer, model.device, common.gather, common.on_rank_0)
        return checksums(cfg.output)

    return predict


def peer(folder, device, batch_size):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(f"{folder}/export/merged", dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/export/merged", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def predict(number):
        rows = list(map(json.loads, Path(folder, f"{number}.jsonl").read_text().splitlines()))
        with open(f"{folder}/peer.jsonl", "w") as output:
            for some in loader.chunks(rows, batch_size):
                prompts = [row["context"] + tokenizer.eos_token for row in some]
                batch = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt").to(device)
                found = model.generate(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
                texts = tokenizer.batch_decode(found[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
                for row, text in zip(some, texts):
                    print(json.dumps({**row, "prediction": text.strip()}), file=output)
        return checksums(output.name)

    return predict


def main():
    parser = compare.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--model_card", default="", help="another GPT-2, which gets no adapter")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new_tokens", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_export(folder, args.model_card, args.new_tokens)
        for number in range(args.rounds + 1):
            write_prompts(folder, number, args.prompts)
        sides = {"nanorecipes": ours, "generate": peer}
        builders = {name: functools.partial(side, folder, args.device, args.batch_size) for name, side in sides.items()}
        title = f"LoRA, {args.new_tokens} tokens for each of {args.prompts} prompts, in batches of {args.batch_size}"
        compare.compare(title, builders, args.device, args.rounds)


if __name__ == "__main__":
    main()
