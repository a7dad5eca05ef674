"""The X-VLM demo's files: the shapes world in the layouts of every task, and the sizes of two tiny towers.

python -m data.xvlm.demo FOLDER
"""

from __future__ import annotations

import argparse
import base64
import json
from pathlib import Path
from typing import Any

from numpy.random import RandomState

from ..batching.order import generator
from ..console import say
from ..formats import files
from ..formats.taskfiles import Entry
from ..shapes import COLOURS, SHAPES, SIZE, Scene, Thing, draw_scenes

DEMO = files.cache_dir() / "xvlm-demo-1"

SPLITS = {"train": 4000, "val": 100, "test": 100}  # scenes in each
OTHER_WORDS = [  # the vocabulary, besides colours and shapes
    *["a", "above", "is", "the", "what", "colour", "shape", "top", "bottom"],
    *["there", "in", "both", "pictures", "picture", "of"],
]
TEXT = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=4, initializer_range=0.1)
VISION = dict(vision_width=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=2, patch_size=8)


def _question(scene: Scene, rng: RandomState) -> tuple[str, str]:
    """(a question about the colour or the shape of one thing, its answer)."""
    place = Scene._fields[rng.randint(2)]  # top or bottom
    thing: Thing = getattr(scene, place)
    if rng.randint(2) == 0:
        return f"What colour is the {place} shape?", thing.colour
    return f"What shape is the {place} colour?", thing.shape


def _statement(scenes: list[Scene], names: list[str], number: int, rng: RandomState) -> Entry:
    """NLVR's entry for a scene and a second one. The first has the colour, so the second decides."""
    colour = scenes[number][rng.randint(2)].colour
    is_true = bool(rng.randint(2))
    other = rng.randint(len(scenes))
    while any(thing.colour == colour for thing in scenes[other]) != is_true:
        other = rng.randint(len(scenes))
    pair = [names[number], names[other]]
    if rng.randint(2):
        pair.reverse()
    return {"images": pair, "sentence": f"There is {colour} in both pictures.", "label": str(is_true)}


def _expressions(scene: Scene, image: str, number: int, split: str) -> list[Entry]:
    """Grounding's entry for each thing. The candidate boxes are the true ones."""
    about_the_image = {"height": SIZE, "width": SIZE, "split": split, "dets": [thing.box for thing in scene]}
    return [
        {"image": image, "text": f"the {thing.name}", "ref_id": ref_id, "bbox": thing.box, **about_the_image}
        for ref_id, thing in enumerate(scene, 2 * number)
    ]


def _centred(thing: Thing) -> list[float]:
    x, y, width, height = thing.box
    return [(x + width / 2) / SIZE, (y + height / 2) / SIZE, width / SIZE, height / SIZE]


def _entries(split: str, scenes: list[Scene], names: list[str], rng: RandomState) -> dict[str, list[Entry]]:
    """The content of each kind of annotation file."""
    entries: dict[str, list[Entry]] = {"captions": [], "vqa": [], "nlvr": [], "refs": [], "places": []}
    for number, (scene, image) in enumerate(zip(scenes, names)):
        caption = scene.caption if split == "train" else [scene.caption]
        entries["captions"].append({"image": image, "caption": caption, "image_id": number})
        question, answer = _question(scene, rng)
        entries["vqa"].append({"image": image, "question": question, "question_id": number, "answer": [answer] * 10})
        entries["nlvr"].append(_statement(scenes, names, number, rng))
        entries["refs"] += _expressions(scene, image, number, split)
        entries["places"].append(
            {
                "image": image,
                "caption": caption,
                "image_id": f"{number:04d}/{split}",
                "sentences": [scene.top.name, scene.bottom.name, None],  # GeoText's files have gaps too
                "bboxes": [_centred(scene.top), _centred(scene.bottom), None],
            }
        )
    return entries


def _write_lines(file: Path, records: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def _write_for_pretraining(root: Path, scenes: list[Scene], pngs: list[bytes]) -> None:
    pairs: list[dict[str, Any]] = []
    regions: list[dict[str, Any]] = []
    for scene, png in zip(scenes, pngs):
        binary = base64.b64encode(png).decode()
        elements = [{"bb": thing.box, "caption": thing.shape, "attributes": [thing.colour]} for thing in scene]
        pairs.append({"binary": binary, "caption": scene.caption})
        regions.append({"binary": binary, "elems": elements})
    _write_lines(root / "images.jsonl", pairs)
    _write_lines(root / "regions.jsonl", regions)


def _write_towers(root: Path) -> None:
    (root / "vision.json").write_text(json.dumps(VISION))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *SHAPES, *OTHER_WORDS]
    sizes = {**TEXT, "vocab_size": len(pieces), "max_position_embeddings": 64, "model_type": "bert"}
    (root / "bert").mkdir(exist_ok=True)
    (root / "bert" / "vocab.txt").write_text("\n".join(pieces) + "\n")
    (root / "bert" / "config.json").write_text(json.dumps(sizes))


def write(root: Path) -> None:
    """images.jsonl and regions.jsonl; <kind>_<split>.json with their images; the towers' sizes and the vocabulary."""
    for seed, (split, count) in enumerate(SPLITS.items()):
        rng = generator(seed)
        scenes = draw_scenes(count, split != "train", rng)
        names = [f"{split}/{split}_{number:05d}.png" for number in range(count)]
        pngs = [scene.png() for scene in scenes]
        (root / split).mkdir(parents=True, exist_ok=True)
        for name, png in zip(names, pngs):
            (root / name).write_bytes(png)
        for kind, entries in _entries(split, scenes, names, rng).items():
            (root / f"{kind}_{split}.json").write_text(json.dumps(entries))
        if split == "train":
            _write_for_pretraining(root, scenes, pngs)
    (root / "answer_list.json").write_text(json.dumps([*COLOURS, *SHAPES]))
    _write_towers(root)


def write_demo() -> None:
    say(f"writing the demo's files to {DEMO}")
    with files.create_folder(DEMO) as folder:
        write(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
