"""The demos' world: pictures of coloured shapes, written in the real file formats.

python -m data.shapes FOLDER
"""

from __future__ import annotations

import argparse
import base64
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from .batching.order import generator
from .formats import images
from .formats.shards import write_shards

SIZE = 32  # pixels on a side
COLOURS = {
    "red": (225, 50, 45),
    "green": (50, 190, 70),
    "blue": (55, 95, 240),
    "yellow": (240, 220, 50),
    "purple": (175, 65, 215),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle", "cross")
QUESTION = "What colour is the {}?"
SPLITS = {"train": 6000, "val": 200}  # scenes; each is drawn anew, so no held-out picture is trained on
WORDS = [*COLOURS, *SHAPES, *"a above below is the What colour top bottom Question Short answer Output".split()]


class Thing(NamedTuple):
    colour: str
    shape: str
    box: tuple[float, float, float, float]  # x, y, width, height in pixels

    @property
    def name(self) -> str:
        return f"{self.colour} {self.shape}"


class Scene(NamedTuple):
    """One thing above another. Nothing said about a scene depends on left and right, so it may be flipped."""

    top: Thing
    bottom: Thing

    @classmethod
    def draw(cls, rng: np.random.RandomState) -> Scene:
        things = []
        for row in range(2):
            side = rng.uniform(12, 14)
            x, y = SIZE / 2 + rng.uniform(-2, 2), SIZE * (row + 0.5) / 2 + rng.uniform(-1, 1)
            colour, shape = list(COLOURS)[rng.randint(len(COLOURS))], SHAPES[rng.randint(len(SHAPES))]
            things.append(Thing(colour, shape, (x - side / 2, y - side / 2, side, side)))
        return cls(*things)

    @property
    def caption(self) -> str:
        return f"a {self.top.name} above a {self.bottom.name}"

    def png(self, oversample: int = 4) -> bytes:
        image = Image.new("RGB", (SIZE * oversample,) * 2, (24, 24, 32))
        pen = ImageDraw.Draw(image)
        for thing in self:
            x, y, side, _ = (oversample * value for value in thing.box)
            pen.polygon([(x + u * side, y + v * side) for u, v in OUTLINES[thing.shape]], COLOURS[thing.colour])
        return images.encode(image.reduce(oversample))


_ARM = [(0.35, 0.0), (0.65, 0.0), (0.65, 0.35), (1.0, 0.35), (1.0, 0.65), (0.65, 0.65)]
OUTLINES: dict[str, list[tuple[float, float]]] = {  # in the unit square
    "circle": [(0.5 + math.cos(i * math.pi / 16) / 2, 0.5 + math.sin(i * math.pi / 16) / 2) for i in range(32)],
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "cross": _ARM + [(1 - u, 1 - v) for u, v in _ARM],
}


def draw_scenes(count: int, distinct: bool, rng: np.random.RandomState) -> list[Scene]:
    """The two things of a scene differ in colour, so that a name tells them apart."""
    scenes: dict[Any, Scene] = {}
    while len(scenes) < count:
        scene = Scene.draw(rng)
        if scene.top.colour != scene.bottom.colour:
            scenes[scene.caption if distinct else len(scenes)] = scene
    return list(scenes.values())


def _document(scenes: list[Scene], pngs: list[bytes]) -> dict[str, Any]:
    """An MMC4 document with one sentence per picture. As in the real data, the pictures are out of order."""
    order = list(reversed(range(len(scenes))))
    return {
        "text_list": [scene.caption for scene in scenes],
        "image_info": [{"image_base64": base64.b64encode(pngs[i]).decode()} for i in order],
        "similarity_matrix": [[0.3 if i == j else 0.1 for j in range(len(scenes))] for i in order],
    }


def _write_annotations(root: Path, split: str, scenes: list[Scene], pngs: list[bytes]) -> None:
    """Loose images with COCO captions and boxes, VQAv2 questions, and class folders by the top shape."""
    records, captions, boxes, questions, answers = [], [], [], [], []
    first = 1 if split == "train" else 1_000_001
    for number, (scene, png) in enumerate(zip(scenes, pngs), first):
        name = f"{number:012d}.png"
        for folder in (root / split, root / "classes" / split / scene.top.shape):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(png)
        records.append({"id": number, "file_name": name, "width": SIZE, "height": SIZE})
        captions.append({"id": number, "image_id": number, "caption": scene.caption})
        for row, thing in enumerate(scene):
            ids = {"id": 2 * number + row, "image_id": number, "category_id": SHAPES.index(thing.shape) + 1}
            boxes.append({**ids, "bbox": thing.box, "area": thing.box[2] * thing.box[3], "iscrowd": 0})
        ids, asked = {"question_id": number, "image_id": number}, scene[number % 2]
        questions.append({**ids, "question": QUESTION.format(f"{Scene._fields[number % 2]} {asked.shape}")})
        answers.append({**ids, "answers": [{"answer": asked.colour, "answer_id": i + 1} for i in range(10)]})
    categories = [{"id": i, "name": shape} for i, shape in enumerate(SHAPES, 1)]
    (root / "annotations").mkdir(exist_ok=True)
    for kind, content in {
        "captions": {"images": records, "annotations": captions},
        "instances": {"images": records, "annotations": boxes, "categories": categories},
        "questions": {"questions": questions},
        "answers": {"annotations": answers},
    }.items():
        (root / "annotations" / f"{kind}_{split}.json").write_text(json.dumps(content))


def write_world(root: Path) -> None:
    """shards/{captions,documents,text}/<split>/, annotations/*_<split>.json, <split>/ and classes/<split>/."""
    for number, (split, count) in enumerate(SPLITS.items()):
        rng = generator(number)
        scenes = [Scene.draw(rng) for _ in range(count)]
        pngs = [scene.png() for scene in scenes]
        documents = [_document(scenes[i : i + 2], pngs[i : i + 2]) for i in range(0, count // 2, 2)]
        for kind, samples in {
            "captions": [{"png": png, "txt": scene.caption.encode()} for scene, png in zip(scenes, pngs)],
            "documents": [{"json": json.dumps(document).encode()} for document in documents],
            "text": [{"txt": f"a {s.bottom.name} is below a {s.top.name}".encode()} for s in scenes[: count // 4]],
        }.items():
            write_shards(samples, str(root / "shards" / kind / split), 1000)
        _write_annotations(root, split, scenes[: SPLITS["val"]], pngs)


def write_classes(root: Path) -> None:
    """<split>/<class>/<image>, in ImageNet's layout. The class is the top thing's colour."""
    for number, (split, count) in enumerate(SPLITS.items()):
        rng = generator(number)
        for i, scene in enumerate(Scene.draw(rng) for _ in range(count)):
            (root / split / scene.top.colour).mkdir(parents=True, exist_ok=True)
            (root / split / scene.top.colour / f"{i:05d}.png").write_bytes(scene.png())


def write_records(root: Path) -> None:
    """train.txt and valid.txt as E2E's `record||description`. No held-out record occurs in training."""
    names = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
    scenes = [(top, bottom) for top in names for bottom in names]
    order = generator(0).permutation(len(scenes))
    for split, numbers in [("valid", order[:64]), ("train", order[64:])]:
        lines = [
            f"top : {top} | bottom : {bottom}||{description}\n"
            for top, bottom in (scenes[i] for i in numbers)
            for description in (f"a {top} is above a {bottom}", f"below a {top} is a {bottom}")
        ]
        (root / f"{split}.txt").write_text("".join(lines))


def write_tokenizer(folder: Path, more_words: Sequence[str] = ()) -> int:
    """A transformers tokenizer in which this world's words are single tokens and other text falls back to bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    end, space, words = "<|endoftext|>", "\u0120", [*WORDS, *more_words]
    tokens = [end, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *(space + word for word in words)]
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([end])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(vocabulary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    target = parser.parse_args().folder
    write_world(target)
    write_records(target)
