"""The shapes world as X-VLM's files, for every task.

python -m data.xvlm.demo FOLDER
"""

from __future__ import annotations

import argparse
import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from ..batching.order import generator
from ..shapes import COLOURS, SHAPES, SIZE, Scene, Thing, draw_scenes

SPLITS = {"train": 4000, "val": 100, "test": 100}
OTHER_WORDS = "a above is the what colour shape top bottom there in both pictures picture of".split()
TEXT = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=4, initializer_range=0.1)
VISION = dict(vision_width=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=2, patch_size=8)


def _question(scene: Scene, rng: np.random.RandomState) -> tuple[str, str]:
    place, kind = Scene._fields[rng.randint(2)], Thing._fields[rng.randint(2)]
    return f"What {kind} is the {place} {'shape' if kind == 'colour' else 'colour'}?", getattr(
        getattr(scene, place), kind
    )


def _statement(scenes: list[Scene], number: int, rng: np.random.RandomState) -> tuple[int, str, bool]:
    """(a second scene, a statement about both, its truth). One of the two always has the colour."""
    colour, truth = scenes[number][rng.randint(2)].colour, bool(rng.randint(2))
    while True:
        other = rng.randint(len(scenes))
        if any(thing.colour == colour for thing in scenes[other]) == truth:
            return other, f"There is {colour} in both pictures.", truth


def _entries(split: str, scenes: list[Scene], rng: np.random.RandomState) -> dict[str, list[Any]]:
    names = [f"{split}/{split}_{number:05d}.png" for number in range(len(scenes))]
    entries: dict[str, list[Any]] = {kind: [] for kind in ("captions", "vqa", "nlvr", "refs", "places")}
    for number, (scene, image) in enumerate(zip(scenes, names)):
        caption = scene.caption if split == "train" else [scene.caption]
        entries["captions"].append({"image": image, "caption": caption, "image_id": number})
        question, answer = _question(scene, rng)
        entries["vqa"].append({"image": image, "question": question, "question_id": number, "answer": [answer] * 10})
        other, sentence, truth = _statement(scenes, number, rng)
        pair = [image, names[other]][:: 1 - 2 * rng.randint(2)]
        entries["nlvr"].append({"images": pair, "sentence": sentence, "label": str(truth)})
        truths = {"height": SIZE, "width": SIZE, "split": split, "dets": [thing.box for thing in scene]}
        for row, thing in enumerate(scene):
            ref = {"image": image, "text": f"the {thing.name}", "ref_id": 2 * number + row, "bbox": thing.box}
            entries["refs"].append({**ref, **truths})
        centred = [[(x + w / 2) / SIZE, (y + h / 2) / SIZE, w / SIZE, h / SIZE] for *_, (x, y, w, h) in scene]
        parts = {"sentences": [*(thing.name for thing in scene), None], "bboxes": [*centred, None]}
        entries["places"].append({"image": image, "caption": caption, "image_id": f"{number:04d}/{split}", **parts})
    return entries


def write(root: Path) -> None:
    """images.jsonl and regions.jsonl; <task>_<split>.json with their images; the towers' sizes and the vocabulary."""
    for number, (split, count) in enumerate(SPLITS.items()):
        rng = generator(number)
        scenes = draw_scenes(count, split != "train", rng)
        entries, pngs = _entries(split, scenes, rng), [scene.png() for scene in scenes]
        (root / split).mkdir(parents=True, exist_ok=True)
        for entry, png in zip(entries["captions"], pngs):
            (root / entry["image"]).write_bytes(png)
        for kind, content in entries.items():
            (root / f"{kind}_{split}.json").write_text(json.dumps(content))
        if split == "train":
            records = [{"binary": base64.b64encode(png).decode(), "caption": s.caption} for s, png in zip(scenes, pngs)]
            elements = [
                [{"bb": t.box, "caption": t.shape, "attributes": [t.colour]} for t in scene] for scene in scenes
            ]
            regions = [{"binary": record["binary"], "elems": elems} for record, elems in zip(records, elements)]
            streams: dict[str, Any] = {"images": records, "regions": regions}
            for name, lines in streams.items():
                (root / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (root / "answer_list.json").write_text(json.dumps([*COLOURS, *SHAPES]))
    (root / "vision.json").write_text(json.dumps(VISION))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *SHAPES, *OTHER_WORDS]
    sizes = {**TEXT, "vocab_size": len(pieces), "max_position_embeddings": 64, "model_type": "bert"}
    (root / "bert").mkdir(exist_ok=True)
    (root / "bert" / "vocab.txt").write_text("\n".join(pieces) + "\n")
    (root / "bert" / "config.json").write_text(json.dumps(sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
