"""The demos' world: pictures of coloured shapes, written in the real file formats.

python -m data.shapes FOLDER
"""

from __future__ import annotations

import argparse
import base64
import itertools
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
BACKGROUND = (24, 24, 32)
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

_SENTENCE_WORDS = ["a", "above", "below", "is", "the", "What", "colour", "top", "bottom"]
_PROMPT_WORDS = ["Question", "Short", "answer", "Output"]
WORDS = [*COLOURS, *SHAPES, *_SENTENCE_WORDS, *_PROMPT_WORDS]

_ANGLES = [i * math.pi / 16 for i in range(32)]
_HALF_CROSS = [(0.35, 0.0), (0.65, 0.0), (0.65, 0.35), (1.0, 0.35), (1.0, 0.65), (0.65, 0.65)]
OUTLINES: dict[str, list[tuple[float, float]]] = {  # polygons in the unit square
    "circle": [(0.5 + math.cos(angle) / 2, 0.5 + math.sin(angle) / 2) for angle in _ANGLES],
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "cross": _HALF_CROSS + [(1 - u, 1 - v) for u, v in _HALF_CROSS],
}

# ---------------------------------------------------------------------------------------------------------------------
# Scenes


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
        """A random scene."""
        top = _draw_thing(SIZE / 4, rng)
        bottom = _draw_thing(SIZE * 3 / 4, rng)
        return cls(top, bottom)

    @property
    def caption(self) -> str:
        return f"a {self.top.name} above a {self.bottom.name}"

    def png(self, oversample: int = 4) -> bytes:
        """Painted `oversample` times too large and then reduced, which smooths the edges."""
        image = Image.new("RGB", (SIZE * oversample, SIZE * oversample), BACKGROUND)
        pen = ImageDraw.Draw(image)
        for thing in self:
            x, y, side, _ = (oversample * value for value in thing.box)
            outline = [(x + u * side, y + v * side) for u, v in OUTLINES[thing.shape]]
            pen.polygon(outline, COLOURS[thing.colour])
        return images.encode(image.reduce(oversample))


def _draw_thing(near_y: float, rng: np.random.RandomState) -> Thing:
    """Every demo's files depend on the order of these draws, and stored runs resume only on the same files."""
    side = rng.uniform(12, 14)
    centre_x = SIZE / 2 + rng.uniform(-2, 2)
    centre_y = near_y + rng.uniform(-1, 1)
    colour = list(COLOURS)[rng.randint(len(COLOURS))]
    shape = SHAPES[rng.randint(len(SHAPES))]
    return Thing(colour, shape, (centre_x - side / 2, centre_y - side / 2, side, side))


def draw_scenes(count: int, distinct: bool, rng: np.random.RandomState) -> list[Scene]:
    """Scenes whose two things differ in colour, so that a name tells them apart. `distinct` gives no caption twice."""
    scenes: dict[str | int, Scene] = {}
    while len(scenes) < count:
        scene = Scene.draw(rng)
        if scene.top.colour != scene.bottom.colour:
            key = scene.caption if distinct else len(scenes)
            scenes[key] = scene
    return list(scenes.values())


def _scenes_of(split: str) -> list[Scene]:
    rng = generator(list(SPLITS).index(split))
    return [Scene.draw(rng) for _ in range(SPLITS[split])]


# ---------------------------------------------------------------------------------------------------------------------
# Files


def write_world(root: Path) -> None:
    """Writes, for each split:

    shards/{captions,documents,text}/<split>/   tar shards
    <split>/ and annotations/*_<split>.json     loose images, with COCO's captions and boxes and VQAv2's questions
    classes/<split>/<shape>/                    the loose images again, sorted by the top thing's shape
    """
    for split in SPLITS:
        scenes = _scenes_of(split)
        pngs = [scene.png() for scene in scenes]
        _write_streams(root, split, scenes, pngs)

        first_id = 1 if split == "train" else 1_000_001
        loose = dict(enumerate(scenes[: SPLITS["val"]], first_id))  # by image id
        for (image_id, scene), png in zip(loose.items(), pngs):
            _write_file(root / split / _file_name(image_id), png)
            _write_file(root / "classes" / split / scene.top.shape / _file_name(image_id), png)
        for kind, content in {**_coco_files(loose), **_vqa_files(loose)}.items():
            _write_file(root / "annotations" / f"{kind}_{split}.json", json.dumps(content).encode())


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _file_name(image_id: int) -> str:
    return f"{image_id:012d}.png"


def _write_streams(root: Path, split: str, scenes: list[Scene], pngs: list[bytes]) -> None:
    """Every scene gets a caption, the first half are paired into documents, and the first quarter are told as text."""
    captions = [{"png": png, "txt": scene.caption.encode()} for scene, png in zip(scenes, pngs)]

    documents = []
    for first in range(0, len(scenes) // 2, 2):
        pair = slice(first, first + 2)
        document = _mmc4_document(scenes[pair], pngs[pair])
        documents.append({"json": json.dumps(document).encode()})

    texts = []
    for scene in scenes[: len(scenes) // 4]:
        sentence = f"a {scene.bottom.name} is below a {scene.top.name}"
        texts.append({"txt": sentence.encode()})

    for stream, samples in {"captions": captions, "documents": documents, "text": texts}.items():
        write_shards(samples, str(root / "shards" / stream / split), per_shard=1000)


def _mmc4_document(scenes: list[Scene], pngs: list[bytes]) -> dict[str, Any]:
    """One sentence for each picture. As in the real data, the pictures are out of order."""
    numbers = range(len(scenes))
    image_info = []
    similarities = []
    for picture in reversed(numbers):
        image_info.append({"image_base64": base64.b64encode(pngs[picture]).decode()})
        similarities.append([0.3 if sentence == picture else 0.1 for sentence in numbers])
    return {
        "text_list": [scene.caption for scene in scenes],
        "image_info": image_info,
        "similarity_matrix": similarities,
    }


def _coco_files(scenes: dict[int, Scene]) -> dict[str, Any]:
    pictures = []
    captions = []
    objects = []
    for image_id, scene in scenes.items():
        pictures.append({"id": image_id, "file_name": _file_name(image_id), "width": SIZE, "height": SIZE})
        captions.append({"id": image_id, "image_id": image_id, "caption": scene.caption})
        for object_id, thing in enumerate(scene, 2 * image_id):
            _, _, width, height = thing.box
            ids = {"id": object_id, "image_id": image_id, "category_id": SHAPES.index(thing.shape) + 1}
            objects.append({**ids, "bbox": thing.box, "area": width * height, "iscrowd": 0})
    categories = [{"id": number, "name": shape} for number, shape in enumerate(SHAPES, 1)]
    return {
        "captions": {"images": pictures, "annotations": captions},
        "instances": {"images": pictures, "annotations": objects, "categories": categories},
    }


def _vqa_files(scenes: dict[int, Scene]) -> dict[str, Any]:
    """One question for each scene, about the top and the bottom thing in turn, with ten answers that agree."""
    questions = []
    annotations = []
    for image_id, scene in scenes.items():
        place = "top" if image_id % 2 == 0 else "bottom"
        thing = getattr(scene, place)
        ids = {"question_id": image_id, "image_id": image_id}
        questions.append({**ids, "question": QUESTION.format(f"{place} {thing.shape}")})
        answers = [{"answer": thing.colour, "answer_id": number} for number in range(1, 11)]
        annotations.append({**ids, "answers": answers})
    return {"questions": {"questions": questions}, "answers": {"annotations": annotations}}


def write_classes(root: Path) -> None:
    """Writes <split>/<class>/<image>, which is ImageNet's layout. The class is the top thing's colour."""
    for split in SPLITS:
        for number, scene in enumerate(_scenes_of(split)):
            _write_file(root / split / scene.top.colour / f"{number:05d}.png", scene.png())


def write_records(root: Path) -> None:
    """Writes train.txt and valid.txt, with E2E's lines of `record||description`. No record is in both."""
    names = [f"{colour} {shape}" for colour, shape in itertools.product(COLOURS, SHAPES)]
    pairs = list(itertools.product(names, names))
    order = generator(0).permutation(len(pairs))
    for split, numbers in {"valid": order[:64], "train": order[64:]}.items():
        lines = []
        for number in numbers:
            top, bottom = pairs[number]
            record = f"top : {top} | bottom : {bottom}"
            lines.append(f"{record}||a {top} is above a {bottom}\n")
            lines.append(f"{record}||below a {top} is a {bottom}\n")
        (root / f"{split}.txt").write_text("".join(lines))


def write_tokenizer(folder: Path, more_words: Sequence[str] = ()) -> int:
    """Writes a transformers tokenizer and returns its size. This world's words are single tokens; the rest is bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    end = "<|endoftext|>"
    words = [*WORDS, *more_words]
    words_after_a_space = ["\u0120" + word for word in words]  # how byte-level BPE spells a space
    single_bytes = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = dict.fromkeys([end, *single_bytes, *words, *words_after_a_space])  # each once, in order
    vocabulary = {token: number for number, token in enumerate(tokens)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([end])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(vocabulary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go")
    target = parser.parse_args().folder
    write_world(target)
    write_records(target)
