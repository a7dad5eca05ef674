"""The shapes world as the grounded model's files.

python -m data.grounded.demo FOLDER
"""

from __future__ import annotations

import argparse
import base64
import json
from pathlib import Path
from typing import Any

from .. import boxes
from ..batching.order import generator
from ..formats.shards import write_shards
from ..shapes import SIZE, Scene, Thing, draw_scenes

SPLITS = {"train": 6000, "val": 100}
WORDS = ["The", "There", "Human", "Assistant", "Where"]


def _marked(template: str, *things: Thing) -> tuple[str, list[dict[str, Any]]]:
    """The template with each thing's name for its {}, and their phrases, which take in the word before."""
    text, phrases = "", []
    for before, thing in zip(template.split("{}"), things):
        text += before + thing.name
        start = text.rfind(" ", 0, -len(thing.name) - 1) + 1
        phrases.append({"span": [start, len(text)], "boxes": [boxes.to_corners(thing.box, SIZE, SIZE)]})
    return text + template.rpartition("{}")[2], phrases


def _caption(scene: Scene, number: int) -> tuple[str, dict[str, Any]]:
    one = scene[number // 6 % 2]
    text, phrases = [
        _marked("a {} above a {}", *scene),
        _marked("the {} is above the {}", *scene),
        _marked("There is the {}", one),
        _marked("The {}", one),
        _marked("The {}", one),
        (f"Question: What colour is the top shape? Short answer: {scene.top.colour}", []),
    ][number % 6]
    return text, {"phrases": phrases, "relations": [[0, 1, 0], [1, 0, 1]] if len(phrases) == 2 else []}


def _write_benchmarks(root: Path, scenes: list[Scene], pngs: list[bytes]) -> None:
    (root / "images").mkdir()
    names = [f"{number:05d}.png" for number in range(len(scenes))]
    lines, aro, cola, questions, answers = list[str](), [], [], [], []
    for number, (scene, png, name) in enumerate(zip(scenes, pngs, names)):
        (root / "images" / name).write_bytes(png)
        for thing in scene:
            corners = ",".join(f"{SIZE * value:.2f}" for value in boxes.to_corners(thing.box, SIZE, SIZE))
            lines.append(
                f"{len(lines)}\t{number}\tthe {thing.name}\t{corners}\t{base64.urlsafe_b64encode(png).decode()}\n"
            )
        whole = dict(zip(("bbox_x", "bbox_y", "bbox_w", "bbox_h"), (0, 0, SIZE, SIZE)))
        aro.append(
            {"image_path": name, "true_caption": f"the {scene.top.name} is above the {scene.bottom.name}", **whole}
        )
        cola += [name, f"{scene.top.name} # above # {scene.bottom.name}"]
        questions.append({"question_id": number, "image_id": number, "question": "What colour is the top shape?"})
        answers.append({"question_id": number, "answers": [{"answer": scene.top.colour}] * 10})
    (root / "refcoco.tsv").write_text("".join(lines))
    pairs = [cola[i : i + 4] for i in range(0, len(cola), 4)]
    for name, content in [
        ("aro", aro),
        ("cola", pairs),
        ("questions", {"questions": questions}),
        ("answers", {"annotations": answers}),
    ]:
        (root / f"{name}.json").write_text(json.dumps(content))


def write(root: Path) -> None:
    """{captions,conversations,text}/<split>/ as shards, and held-out files for RefCOCO, ARO, Cola and VQA."""
    for number, (split, count) in enumerate(SPLITS.items()):
        scenes = draw_scenes(count, False, generator(number))
        pngs, captions, conversations = [scene.png() for scene in scenes], [], []
        for i, (scene, png) in enumerate(zip(scenes, pngs)):
            text, stated = _caption(scene, i)
            captions.append({"png": png, "txt": text.encode(), "json": json.dumps(stated).encode()})
            turns = [
                {"from": "human", "value": "What is above?"},
                {"from": "gpt", **dict(zip(("value", "phrases"), _marked("The {}", scene.top)))},
            ]
            conversations.append({"png": png, "json": json.dumps({"conversations": turns}).encode()})
        texts = [{"txt": f"a {s.bottom.name} is below a {s.top.name}".encode()} for s in scenes[:500]]
        for kind, samples in [("captions", captions), ("conversations", conversations[:500]), ("text", texts)]:
            write_shards(samples, str(root / kind / split), 1000)
    _write_benchmarks(root, scenes, pngs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
