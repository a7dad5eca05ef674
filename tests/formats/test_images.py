import io
import json
import os
import struct
import zlib

import numpy as np
import pytest
from harness import fixture
from PIL import Image

from data.errors import Rejected
from data.formats import images


@pytest.mark.golden
def test_images_as_scraped():
    folder = fixture("data", "odd_images")
    expected = json.loads((folder / "expected.json").read_text())
    for name, case in expected["files"].items():
        if case["outcome"] == "skip":
            with pytest.raises(Rejected, match=f"bad_image.*{name}"):
                images.read(str(folder / "files" / name))
            continue
        image = images.read(str(folder / "files" / name))
        pixels = np.asarray(image)
        width, height = image.size
        corner = pixels[: max(1, height // 2), : max(1, width // 2)]
        assert [width, height] == case["size"], name
        assert pixels.mean((0, 1)) == pytest.approx(case["mean_rgb"], abs=expected["tolerance"]), name
        assert corner.mean((0, 1)) == pytest.approx(case["top_left_mean_rgb"], abs=expected["tolerance"]), name
        assert images.centre_square(image, 32).shape == (3, 32, 32)


def test_transparency_and_sixteen_bits():
    def only_pixel(image):
        return images.decode(images.encode(image)).getpixel((0, 0))

    assert only_pixel(Image.new("LA", (1, 1), (0, 0))) == (255, 255, 255)
    assert only_pixel(Image.new("I;16", (1, 1), 257 * 100)) == (100, 100, 100)


def ramp(kind, black, white):
    file = io.BytesIO()
    Image.fromarray(np.linspace(black, white, 52)[None].astype(kind)).save(file, "TIFF")
    return np.asarray(images.decode(file.getvalue()))[0, :, 0].tolist()


@pytest.mark.parametrize("kind, white", [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)])
def test_thirty_two_bits_are_scaled(kind, white):
    assert ramp(kind, 0, white) == list(range(0, 256, 5))


@pytest.mark.parametrize("values", [("f4", -1, 1), ("f4", 0, 3), ("f4", 0, np.nan), ("i4", 0, 1e6), ("u2", 0, 255)])
def test_values_of_no_usual_range_are_refused(values):
    with pytest.raises(Rejected, match="no usual range"):
        ramp(*values)


@pytest.mark.parametrize("side", [9000, 90000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = bytearray(images.encode(Image.new("RGB", (1, 1))))
    png[16:24] = struct.pack(">II", side, side)  # width and height in the header
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))  # the header's checksum
    with pytest.raises(Rejected, match="too_large"):
        images.decode(bytes(png))


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "a.jpg").touch()
    os.truncate(tmp_path / "a.jpg", 1 << 40)
    with pytest.raises(Rejected, match="too_large"):
        images.read(str(tmp_path / "a.jpg"))


def test_geometry_equals_open_clips():
    transform = pytest.importorskip("open_clip").image_transform(48, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))
    rng = np.random.RandomState(0)
    for _ in range(40):
        height, width = rng.randint(20, 200, 2)
        image = Image.fromarray(rng.randint(0, 256, (height, width, 3), np.uint8))
        theirs = (transform(image).numpy() * 255).round()
        difference = np.abs(images.centre_square(image, 48) - theirs)
        assert difference.max() == 0
