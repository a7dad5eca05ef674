"""The grounded demo's files: the shapes world with boxes. To write a small example of each format:

python -m data.grounded.demo FOLDER
"""

from __future__ import annotations

import argparse
import base64
import json
from pathlib import Path
from typing import Any

import torch

from .. import boxes, shapes
from ..batching.order import generator
from ..console import say
from ..flamingo.demo import tiny_language_model, write_tower
from ..formats import files, weights
from ..formats.shards import write_shards
from ..shapes import SIZE, Scene, Thing

DEMO = files.cache_dir() / "grounded-demo-1"
SPLITS = {"train": 6000, "val": 100}  # scenes
FEW = 500  # how many of a split's scenes also become conversations and plain text
SHARD_SIZE = 1000
WORDS = ["The", "There", "Human", "Assistant", "Where"]  # that the tokenizer needs besides the world's own
QUESTION = "What colour is the top shape?"


def _marked(template: str, *things: Thing) -> tuple[str, list[dict[str, Any]]]:
    """The template with each thing's name for its {}, and their phrases, which take in the word before."""
    *befores, ending = template.split("{}")
    text = ""
    phrases = []
    for before, thing in zip(befores, things):
        text += before
        start = text.rstrip(" ").rfind(" ") + 1
        text += thing.name
        phrases.append({"span": [start, len(text)], "boxes": [boxes.to_corners(thing.box, SIZE, SIZE)]})
    return text + ending, phrases


def _caption(scene: Scene, png: bytes, number: int) -> dict[str, bytes]:
    """Six forms take turns, and after each round the other shape is the one that is named alone."""
    rounds, form = divmod(number, 6)
    alone = scene.bottom if rounds % 2 else scene.top
    forms = [
        _marked("a {} above a {}", scene.top, scene.bottom),
        _marked("the {} is above the {}", scene.top, scene.bottom),
        _marked("There is the {}", alone),
        _marked("The {}", alone),
        _marked("The {}", alone),
        _marked(f"Question: {QUESTION} Short answer: {scene.top.colour}"),
    ]
    text, phrases = forms[form]
    relations = [[0, 1, 0], [1, 0, 1]] if len(phrases) == 2 else []  # class 0 is "above", class 1 "below"
    stated = {"phrases": phrases, "relations": relations}
    return {"png": png, "txt": text.encode(), "json": json.dumps(stated).encode()}


def _conversation(scene: Scene, png: bytes) -> dict[str, bytes]:
    answer, phrases = _marked("The {}", scene.top)
    turns = [{"from": "human", "value": "What is above?"}, {"from": "gpt", "value": answer, "phrases": phrases}]
    return {"png": png, "json": json.dumps({"conversations": turns}).encode()}


def _plain_text(scene: Scene) -> dict[str, bytes]:
    return {"txt": f"a {scene.bottom.name} is below a {scene.top.name}".encode()}


def _write_refcoco(file: Path, scenes: list[Scene], pngs: list[bytes]) -> None:
    lines: list[str] = []
    for number, (scene, png) in enumerate(zip(scenes, pngs)):
        image = base64.urlsafe_b64encode(png).decode()
        for thing in scene:
            corners = ",".join(f"{SIZE * share:.2f}" for share in boxes.to_corners(thing.box, SIZE, SIZE))
            lines.append(f"{len(lines)}\t{number}\tthe {thing.name}\t{corners}\t{image}\n")
    file.write_text("".join(lines))


def _write_benchmarks(root: Path, scenes: list[Scene], pngs: list[bytes]) -> None:
    _write_refcoco(root / "refcoco.tsv", scenes, pngs)
    (root / "images").mkdir()
    whole_image = {"bbox_x": 0, "bbox_y": 0, "bbox_w": SIZE, "bbox_h": SIZE}
    aro = []
    cola = []
    questions = []
    answers = []
    for number, (scene, png) in enumerate(zip(scenes, pngs)):
        name = f"{number:05d}.png"
        (root / "images" / name).write_bytes(png)
        caption = f"the {scene.top.name} is above the {scene.bottom.name}"
        aro.append({"image_path": name, "true_caption": caption, **whole_image})
        cola.append([name, f"{scene.top.name} # above # {scene.bottom.name}"])
        questions.append({"question_id": number, "image_id": number, "question": QUESTION})
        answers.append({"question_id": number, "answers": [{"answer": scene.top.colour}] * 10})
    cola_pairs = [first + second for first, second in zip(cola[::2], cola[1::2])]
    (root / "aro.json").write_text(json.dumps(aro))
    (root / "cola.json").write_text(json.dumps(cola_pairs))
    (root / "questions.json").write_text(json.dumps({"questions": questions}))
    (root / "answers.json").write_text(json.dumps({"annotations": answers}))


def write(root: Path) -> None:
    """{captions,conversations,text}/<split>/ as shards, and held-out files for RefCOCO, ARO, Cola and VQA."""
    for seed, (split, count) in enumerate(SPLITS.items()):
        scenes = shapes.draw_scenes(count, False, generator(seed))
        pngs = [scene.png() for scene in scenes]
        captions = [_caption(scene, pngs[number], number) for number, scene in enumerate(scenes)]
        conversations = [_conversation(scene, png) for scene, png in zip(scenes[:FEW], pngs)]
        texts = [_plain_text(scene) for scene in scenes[:FEW]]
        write_shards(captions, str(root / "captions" / split), SHARD_SIZE)
        write_shards(conversations, str(root / "conversations" / split), SHARD_SIZE)
        write_shards(texts, str(root / "text" / split), SHARD_SIZE)
    _write_benchmarks(root, scenes, pngs)  # from the last split, which is held out


def write_demo() -> None:
    """The world, and a tiny vision tower and language model with random weights."""
    say(f"writing the demo's files to {DEMO}")
    torch.manual_seed(0)
    with files.create_folder(DEMO) as folder, weights.loading("the demo's models"):
        write(folder)
        vocab_size = shapes.write_tokenizer(folder / "lm", WORDS)
        tiny_language_model(vocab_size).save_pretrained(folder / "lm")
        write_tower(folder / "vision", initializer_range=0.06)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
