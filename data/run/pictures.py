"""The pictures that a run leaves behind: loss curves and sheets of captioned images, with boxes or heat maps."""

from __future__ import annotations

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..formats import images

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 2000  # per curve; longer runs are thinned
FIRST_BATCH = "first_batch.png"  # in a run's samples/
MAX_CELLS = 24  # of a first batch
ORANGE = (255, 140, 0)

# ---------------------------------------------------------------------------------------------------------------------
# Loss curves


class _Curve:
    """Evenly spaced points of one loss. Whenever there are too many, every second one is dropped."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[float] = []
        self.offered = 0
        self.stride = 1

    def add(self, step: int, value: float) -> None:
        if self.offered % self.stride == 0:
            self.steps.append(step)
            self.values.append(value)
        self.offered += 1
        if len(self.steps) > MAX_POINTS:
            self.steps = self.steps[::2]
            self.values = self.values[::2]
            self.stride *= 2


def curves(rows: Iterable[dict[str, Any]]) -> bytes:
    """A PNG of every loss in the rows of metrics.jsonl, training on the left and validation on the right."""
    from matplotlib.figure import Figure

    training: dict[str, _Curve] = defaultdict(_Curve)
    validation: dict[str, _Curve] = defaultdict(_Curve)
    for row in rows:
        for key, value in row.items():
            if value is None or key == "loss_scale":
                continue
            if key.startswith("loss"):
                training[key].add(row["step"], value)
            elif key.startswith("val_loss"):
                validation[key].add(row["step"], value)

    panels = {"training": training, "validation": validation}
    titles = [title for title, losses in panels.items() if losses]
    figure = Figure(figsize=(5 * max(1, len(titles)), 3.4), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(1, len(titles), number, title=title, xlabel="update", ylabel="loss")
        _plot(axes, panels[title])
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _plot(axes: Axes, losses: dict[str, _Curve]) -> None:
    drawn = []
    for key, curve in losses.items():
        points = (curve.steps, curve.values)
        if points in drawn:  # a lone term repeats the total
            continue
        drawn.append(points)
        marker = "." if len(curve.steps) < 30 else ""
        axes.plot(curve.steps, curve.values, label=key, linewidth=1.2, marker=marker)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize=8)


# ---------------------------------------------------------------------------------------------------------------------
# Images


def with_boxes(image: Image.Image, boxes: Iterable[Sequence[float]], side: int = 300) -> Image.Image:
    """The image, resized to fit `side`, with boxes [x, y, width, height] drawn on it."""
    scale = side / max(image.size)
    resized = ImageOps.contain(image, (side, side))
    pen = ImageDraw.Draw(resized)
    for x, y, width, height in boxes:
        corners = [x, y, x + max(0, width), y + max(0, height)]
        pen.rectangle([scale * value for value in corners], outline=ORANGE, width=side // 75)
    return resized


def with_heat(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """The image, darkened where a heat map of the same size is cold."""
    hottest = max(heat.max(), 1e-30)
    brightness = 0.2 + 0.8 * heat.clip(min=0) / hottest
    pixels = np.asarray(image) * brightness[..., None]
    return Image.fromarray(pixels.astype(np.uint8))


def side_by_side(*pair: Image.Image, side: int = 150) -> Image.Image:
    """Images in a row, each fitted into a square."""
    gap = 6
    canvas = Image.new("RGB", (len(pair) * (side + gap) - gap, side), "white")
    for number, image in enumerate(pair):
        square = ImageOps.pad(image, (side, side), color="white")
        canvas.paste(square, (number * (side + gap), 0))
    return canvas


def sheet(cells: Sequence[tuple[Image.Image, str]], columns: int = 6, side: int = 150) -> bytes:
    """A PNG of images in a grid, each with its text underneath."""
    margin = 10  # all sizes are in pixels
    line_height = 16
    letter_width = 7
    wrapped = [textwrap.wrap(text, side // letter_width, max_lines=5) for _, text in cells]
    text_height = line_height * max(len(lines) for lines in wrapped) + 4
    cell_width = side + margin
    cell_height = side + margin + text_height
    columns = min(columns, len(cells))
    rows = math.ceil(len(cells) / columns)

    canvas = Image.new("RGB", (columns * cell_width + margin, rows * cell_height + margin), "white")
    pen = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(13)
    for number, (image, _) in enumerate(cells):
        row, column = divmod(number, columns)
        x = margin + column * cell_width
        y = margin + row * cell_height
        square = ImageOps.pad(image, (side, side), Image.Resampling.LANCZOS, color="white")
        canvas.paste(square, (x, y))
        y += side + 3
        for line in wrapped[number]:
            pen.text((x, y), line, fill="black", font=font)
            y += line_height
    return images.encode(canvas)


def first_batch(pixels: Iterable[Any], texts: Iterable[str], boxes: Sequence[Iterable[Sequence[float]]] = ()) -> bytes:
    """A PNG of the start of a batch as the model gets it, each image with its caption or label.

    An image is PIL's, or uint8 (3, height, width). Its boxes are [x, y, width, height] in its pixels.
    """
    cells = []
    for number, image, text in zip(range(MAX_CELLS), pixels, texts):
        if not isinstance(image, Image.Image):
            image = Image.fromarray(np.asarray(image).transpose(1, 2, 0))
        cells.append((with_boxes(image, boxes[number]) if number < len(boxes) else image, text))
    return sheet(cells)
