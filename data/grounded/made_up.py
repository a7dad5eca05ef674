"""The grounded model's rows of random tokens and pixels, as data/flamingo/made_up.py has them for Flamingo."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..flamingo.made_up import Shape, pixels
from ..flamingo.streams import ModelInput
from ..run.fields import AnyConfig
from .batches import Rows, captions_per_row, lay_out
from .samples import Marked, Style, Writer

CAPTION = "a cat on a mat"
PHRASES = [{"span": [0, 5], "boxes": [[0.1, 0.1, 0.6, 0.5]]}, {"span": [9, 14], "boxes": [[0.2, 0.4, 0.9, 0.9]]}]


def largest(cfg: AnyConfig, patches: int, rows: Mapping[str, int]) -> dict[str, Shape]:
    """So many full rows of each stream."""
    images = {"laion": captions_per_row(cfg, patches)}
    return {name: Shape(count, cfg.max_length, images.get(name, 0)) for name, count in rows.items()}


def rows(model: ModelInput, style: Style, patches: int, shapes: Mapping[str, Shape]) -> Rows:
    """Each image has a caption with two phrases. Random targets fill the rest of a row."""
    rng = np.random.RandomState(0)
    marks = model.vocabulary

    def row(shape: Shape) -> Marked:
        writer = Writer(marks, style, patches, shape.tokens - 1)
        images = (pixels(model.image_size, rng) for _ in range(shape.images))
        captions = (writer.caption(CAPTION, {"phrases": PHRASES}, image, lambda: 0.0) for image in images)
        packed, _ = writer.pack(captions, is_text=False)
        packed.add(rng.randint(marks.pretrained_size, size=shape.tokens - len(packed.ids)).tolist(), labelled=True)
        return packed

    groups = [[row(shape) for _ in range(shape.rows)] for shape in shapes.values()]
    return lay_out(groups, model.image_size, patches, style.region_slots, model.packed, list(shapes))
