"""A box stays on its object, however the picture was stored."""

import io

import numpy as np
import pytest
from PIL import Image

from data import boxes
from data.errors import Rejected, UserError
from data.formats import frames, images, layouts


def photo(size, box, orientation=1, kind="PNG"):
    """Black, with the box in white."""
    x, y, width, height = box
    image = Image.new("RGB", size)
    image.paste("white", (x, y, x + width, y + height))
    exif = Image.Exif()
    exif[images.EXIF_ORIENTATION] = orientation
    file = io.BytesIO()
    image.save(file, kind, exif=exif)
    return file.getvalue()


def white_box(content):
    left, top, right, bottom = images.decode(content).getbbox()
    return [left, top, right - left, bottom - top]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_follow_any_turn_and_scale(orientation, kind):
    rng = np.random.RandomState(orientation)
    for _ in range(10):
        size = (int(rng.randint(60, 90)), int(rng.randint(20, 40)))
        box = rng.randint(1, 10, 4).tolist()
        content = photo(size, box, orientation, kind)
        header, seen = images.header(content), white_box(content)
        assert header.size == images.decode(content).size
        assert boxes.from_corners(
            boxes.upright(boxes.to_corners(box, *size), orientation), *header.size
        ) == pytest.approx(seen)

        drawn_on = [(header.size, seen)] + [(size, box)] * (orientation in images.SIDEWAYS)
        for scale in (1, 0.5, 3):
            for (width, height), drawn in drawn_on:
                frame = frames.frame_of(header, (scale * width, scale * height), "photo")
                assert frame.box([*(scale * np.array(drawn)), 0.9]) == pytest.approx([*seen, 0.9])


def test_rounded_sides_keep_the_shape_and_a_crop_does_not():
    rng = np.random.RandomState(0)
    for _ in range(500):
        size = rng.randint(200, 5000, 2)
        assert frames.same_shape(size, (size * rng.uniform(0.1, 3)).round())
    with pytest.raises(Rejected, match="photo is 64 x 48, but its boxes are for 640 x 427"):
        frames.frame_of(images.Header((64, 48), 1), (640, 427), "photo")


def test_a_turn_that_the_size_cannot_show_is_named(capsys):
    assert frames.Fitter().frame(photo((30, 20), [1, 1, 2, 2], orientation=3), (30, 20), "a.png").is_same
    assert "a.png is turned by its EXIF tag" in capsys.readouterr().out


def test_a_turned_box_gives_the_hull_of_its_corners():
    rng = np.random.RandomState(0)
    for _ in range(50):
        x, y, width, height, degrees = rng.uniform(1, 360, 5)
        arms = np.array([complex(a * width, b * height) / 2 for a in (-1, 1) for b in (-1, 1)])
        corners = complex(x + width / 2, y + height / 2) + arms * np.exp(1j * np.radians(degrees))
        hull = [corners.real.min(), corners.imag.min(), np.ptp(corners.real), np.ptp(corners.imag)]
        row = {"bbox": [x, y, width, height], "attributes": {"rotation": degrees}}
        assert layouts.plain_box(row, None, "here") == pytest.approx(hull)


@pytest.mark.parametrize("more", [{"angle": 0.5}, {"bbox": [1, 2, 3, 4, 45]}, {"bbox_mode": 0}, {"rotation": "left"}])
def test_other_kinds_of_box_are_refused(more):
    with pytest.raises(UserError, match="here"):
        layouts.plain_box({"bbox": [1, 2, 3, 4], **more}, None, "here")
