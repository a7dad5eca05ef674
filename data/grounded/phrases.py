"""Texts with boxes, made by rule from an image's objects: its categories as a caption names them, or on their own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .. import boxes
from ..boxes import Box
from ..formats import layouts
from . import evals

Phrase = dict[str, Any]  # "span" of characters, "boxes" as corners, and perhaps "scores" and a "long_span"

OTHER_NAMES = {  # what captions call COCO's categories, besides their names
    "person": "man men woman women people boy girl child children kid guy lady player skier surfer skateboarder",
    "airplane": "plane jet",
    "bicycle": "bike",
    "cat": "kitten",
    "cell phone": "phone cellphone",
    "couch": "sofa",
    "cow": "cattle",
    "dining table": "table",
    "dog": "puppy",
    "donut": "doughnut",
    "fire hydrant": "hydrant",
    "refrigerator": "fridge",
    "sports ball": "ball",
    "tennis racket": "racket racquet",
    "tv": "television",
}


def expression_texts(expression: str, corners: list[Box]) -> list[tuple[str, Phrase]]:
    """An expression in the two forms in which RefCOCO's evaluation asks for it: "Red cup" and "There is a red cup"."""
    opening, following = evals.expression_forms(expression)
    forms = [(opening, 0), (f"There is{following}", len("There is "))] if opening else []
    return [(text, {"span": [start, len(text)], "boxes": corners}) for text, start in forms]


def named_objects(caption: str, objects: dict[str, list[Box]]) -> list[Phrase]:
    """Where a caption first names each category, as a whole word. The long span takes in an article before it."""
    any_article = "|".join(evals.ARTICLES)
    lead_in = rf"(?:{any_article}) (?:\w+ )?"  # as in "a " or "two brown "
    phrases = []
    for category, corners in objects.items():
        names = [category, *OTHER_NAMES.get(category, "").split()]
        any_name = "|".join(re.escape(name) for name in names)
        noun = rf"(?:{any_name})(?:e?s)?"  # or its plural
        match = re.search(rf"\b(?:{lead_in})?\b(?P<noun>{noun})\b", caption, re.IGNORECASE)
        if match:
            phrases.append({"span": match.span("noun"), "long_span": match.span(), "boxes": corners})
    return phrases


def corners_by_category(in_image: Sequence[layouts.CocoObject]) -> dict[str, list[Box]]:
    """Largest first."""
    corners: dict[str, list[Box]] = {}
    by_size = sorted(in_image, key=lambda thing: boxes.area(thing.box), reverse=True)
    for category, box, (width, height) in by_size:
        corners.setdefault(category, []).append(boxes.to_corners(box, width, height))
    return corners
