"""The pictures that a run leaves behind: loss curves and sheets of captioned images, with boxes or heat maps."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..formats import images

MAX_POINTS = 2000  # per curve; longer runs are thinned


def curves(rows: Iterable[dict[str, Any]]) -> bytes:
    """A PNG of every loss in the rows of metrics.jsonl, training on the left and validation on the right."""
    from matplotlib.figure import Figure

    series: dict[str, list[tuple[int, float]]] = {}
    stride: dict[str, int] = {}
    seen: dict[str, int] = {}
    for row in rows:
        for key, value in row.items():
            if key.startswith(("loss", "val_loss")) and key != "loss_scale" and value is not None:
                seen[key] = seen.get(key, -1) + 1
                if seen[key] % stride.setdefault(key, 1) == 0:
                    series.setdefault(key, []).append((row["step"], value))
                if len(series[key]) > MAX_POINTS:
                    series[key], stride[key] = series[key][::2], stride[key] * 2
    panels = {"training": [k for k in series if k[0] == "l"], "validation": [k for k in series if k[0] == "v"]}
    panels = {title: keys for title, keys in panels.items() if keys}
    figure = Figure(figsize=(5 * max(1, len(panels)), 3.4), layout="constrained")
    for number, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number, title=title, xlabel="update", ylabel="loss")
        for i, key in enumerate(keys):
            if all(series[key] != series[earlier] for earlier in keys[:i]):  # a lone term repeats the total
                axes.plot(*zip(*series[key]), label=key, linewidth=1.2, marker="." if len(series[key]) < 30 else "")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, fontsize=8)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def with_boxes(image: Image.Image, boxes: Iterable[Sequence[float]], side: int = 300) -> Image.Image:
    """The image, resized to fit `side`, with boxes [x, y, width, height] drawn on it."""
    scale, image = side / max(image.size), ImageOps.contain(image, (side, side))
    for x, y, width, height in boxes:
        corners = [scale * value for value in (x, y, x + max(0, width), y + max(0, height))]
        ImageDraw.Draw(image).rectangle(corners, outline=(255, 140, 0), width=side // 75)
    return image


def with_heat(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Dark where a map of the image's size is cold."""
    light = 0.2 + 0.8 * heat.clip(min=0) / max(heat.max(), 1e-30)
    return Image.fromarray((np.asarray(image) * light[..., None]).astype(np.uint8))


def side_by_side(*pair: Image.Image, side: int = 150) -> Image.Image:
    canvas = Image.new("RGB", (len(pair) * (side + 6) - 6, side), "white")
    for number, image in enumerate(pair):
        canvas.paste(ImageOps.pad(image, (side, side), color="white"), (number * (side + 6), 0))
    return canvas


def sheet(cells: Sequence[tuple[Image.Image, str]], columns: int = 6, side: int = 150) -> bytes:
    """A PNG of images in a grid, each with its text underneath."""
    margin, line_height = 10, 16
    texts = [textwrap.wrap(text, side // 7, max_lines=5) for _, text in cells]
    width, height = side + margin, side + margin + line_height * max(map(len, texts)) + 4
    columns = min(columns, len(cells))
    canvas = Image.new("RGB", (columns * width + margin, -(-len(cells) // columns) * height + margin), "white")
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    for i, ((image, _), lines) in enumerate(zip(cells, texts)):
        x, y = margin + i % columns * width, margin + i // columns * height
        canvas.paste(ImageOps.pad(image, (side, side), Image.Resampling.LANCZOS, color="white"), (x, y))
        for number, line in enumerate(lines):
            pen.text((x, y + side + 3 + number * line_height), line, fill="black", font=font)
    return images.encode(canvas)
