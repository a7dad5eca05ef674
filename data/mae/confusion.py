"""Which classes a classifier gets right, and which it takes for which: as scores, as a line of text and as a picture.

The answers are kept as pairs and never as a whole matrix, which for 20,000 classes would take gigabytes.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from ..formats import images
from .classes import name_of

MOST_SHOWN = 20  # classes in the picture
LONGEST_NAME = 28  # letters in the picture
RIGHT = (33, 102, 172)  # the colour of a cell on the diagonal that has its whole row
WRONG = (200, 60, 30)


class Confusion:
    """`labels` and `guesses` are the numbers of each image's class and of the model's first guess."""

    def __init__(self, labels: Sequence[int], guesses: Sequence[int], names: Sequence[str]) -> None:
        self.names = names
        self.pairs = Counter(zip(labels, guesses))
        self.sizes = Counter(labels)  # images in each class
        self.accuracy = {label: self.pairs[label, label] / self.sizes[label] for label in sorted(self.sizes)}

    def balanced_accuracy(self) -> float:
        """Every class that has images counts the same, however rare it is."""
        return sum(self.accuracy.values()) / len(self.accuracy)

    def scores(self) -> dict[str, float]:
        """For eval.json."""
        return {f"top1/{name_of(label, self.names)}": accuracy for label, accuracy in self.accuracy.items()}

    def worst(self, count: int = 5) -> str:
        labels = sorted(self.accuracy, key=self.accuracy.__getitem__)[:count]
        parts = [f"{name_of(k, self.names)} {self.pairs[k, k]} of {self.sizes[k]}" for k in labels]
        return f"least often right: {', '.join(parts)}"

    def shown(self) -> list[int]:
        """All classes that occur or, if those are too many, the ones in the commonest mistakes."""
        mistakes = [pair for pair, _ in self.pairs.most_common() if pair[0] != pair[1]]
        by_interest = dict.fromkeys([*(number for pair in mistakes for number in pair), *self.accuracy])
        return sorted(list(by_interest)[:MOST_SHOWN])

    def picture(self) -> bytes:
        """A PNG with a row for each true class and a column for each guess. A cell's shade is its share of the row."""
        shown = self.shown()
        occurring = {number for pair in self.pairs for number in pair}
        headings = [self._heading(number) for number in shown]
        title = "Rows: the true class. Columns: the model's guess."
        cell = 64 if len(shown) <= 5 else 38  # all sizes are in pixels
        font = ImageFont.load_default(13)
        columns = headings
        if len(shown) < len(occurring):
            columns = [*headings, "any other"]
            title += f" These {len(shown)} of {len(occurring):,} classes are in the commonest mistakes."

        left = 20 + round(max(map(font.getlength, columns)))  # room for the names, beside the grid and above it
        top = 30 + left
        right = left + cell * len(columns)
        size = (max(right + 120, 20 + round(font.getlength(title))), top + cell * len(shown) + 10)
        canvas = Image.new("RGB", size, "white")
        pen = ImageDraw.Draw(canvas)
        pen.text((10, 8), title, "black", font)
        pen.text((right + 10, top - 14), "right", "black", font, anchor="lm")
        for column, heading in enumerate(columns):
            strip = Image.new("RGB", (left - 10, cell), "white")
            ImageDraw.Draw(strip).text((0, cell // 2), heading, "black", font, anchor="lm")
            canvas.paste(strip.rotate(90, expand=True), (left + column * cell, 34))

        for row, label in enumerate(shown):
            y = top + row * cell
            middle = y + cell // 2
            pen.text((left - 8, middle), headings[row], "black", font, anchor="rm")
            pen.text((right + 10, middle), self._verdict(label), "black", font, anchor="lm")
            counts = [self.pairs[label, guess] for guess in shown]
            counts.append(self.sizes[label] - sum(counts))  # for "any other"
            for column, count in enumerate(counts[: len(columns)]):
                x = left + column * cell
                share = count / max(1, self.sizes[label])
                pen.rectangle([x, y, x + cell, y + cell], _shade(RIGHT if column == row else WRONG, share), "lightgrey")
                ink = "white" if share > 0.6 else "black"
                pen.text((x + cell // 2, middle), str(count or ""), ink, font, anchor="mm")
        return images.encode(canvas)

    def _heading(self, number: int) -> str:
        """The font has little but ASCII. So accents are left out, and a name in other letters gets its number too."""
        letters = unicodedata.normalize("NFKD", name_of(number, self.names))
        name = " ".join("".join(letter for letter in letters if not unicodedata.combining(letter)).split())
        if not name.isascii():
            name = f"#{number} {name}"
        return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 11]}...{name[-8:]}"

    def _verdict(self, label: int) -> str:
        return f"{self.accuracy[label]:.0%} of {self.sizes[label]:,}" if label in self.accuracy else "no images"


def _shade(colour: tuple[int, int, int], share: float) -> tuple[int, ...]:
    strength = 0.1 + 0.9 * share if share else 0.0  # a single mistake is still to be seen
    return tuple(round(255 + strength * (value - 255)) for value in colour)
