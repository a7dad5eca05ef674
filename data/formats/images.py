"""Image files as scraped, decoded to RGB by one policy.

EXIF orientation is applied, transparency is laid over white, an animation gives its first frame, 16-bit values are
divided by 257, 32-bit values are scaled from their usual range, and a truncated file is refused instead of padded.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..errors import Rejected, UserError, first_line
from . import files

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 << 20
EXTENSIONS = ("jpg", "png", "jpeg", "webp", "gif", "bmp", "tif", "tiff")
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # told by content; Pillow's other decoders stay unused
EXIF_ORIENTATION = 0x0112  # the number of the tag
UPRIGHT = 1  # its value if the image needs no turning
SIDEWAYS = (5, 6, 7, 8)  # its values that swap width and height
TIFF_WIDTH, TIFF_HEIGHT = 256, 257  # numbers of tags
WHITES = (1, 255, 65535, 2**31 - 1)  # what white usually is in a 32-bit file, which does not say


def is_image_name(name: str) -> bool:
    return files.extension(name) in EXTENSIONS


def is_unread_format(name: str) -> bool:
    """Whether it is named like a picture that is not decoded, as phones and cameras write them."""
    return files.extension(name) in ("heic", "heif", "avif", "jxl", "jp2", "jfif", "ppm", "pgm", "dng", "dcm")


def among(members: dict[str, bytes]) -> bytes:
    """The image among the members of a shard's sample."""
    for extension in EXTENSIONS:
        if extension in members:
            return members[extension]
    raise Rejected("missing_member", f"no image among .{', .'.join(members)}")


def decode(content: bytes, least_side: int = 0) -> Image.Image:
    """With `least_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, but with no side shorter than that."""
    with _rejecting_damage():
        return _to_rgb(_load_upright(content, least_side))


def to_rgb(image: Image.Image) -> Image.Image:
    """An image that the caller has opened, by the same policy."""
    with _rejecting_damage():
        return _to_rgb(ImageOps.exif_transpose(image))


@contextmanager
def _rejecting_damage() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # bad EXIF blocks, and Pillow's own size warning
            yield
    except (Rejected, UserError):
        raise
    except Image.DecompressionBombError:
        raise Rejected("too_large", f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Rejected("bad_image", "not an image") from None
    except Exception as error:  # decoders raise nearly anything on damaged input
        raise Rejected("bad_image", first_line(error)) from None


def _load_upright(content: bytes, least_side: int) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)  # reads only the header
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if least_side:
        image.draft(None, (least_side, least_side))
    image.load()
    if image.getexif().get(EXIF_ORIENTATION, UPRIGHT) == UPRIGHT:
        return image  # exif_transpose would copy it
    return ImageOps.exif_transpose(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Grey of 16 or 32 bits. Values that would come out all black or all white are refused."""
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if image.mode.startswith("I;16") or image.format == "PNG":  # Pillow 9 widens a 16-bit PNG
        white = 65535
        dimmest = 256
    else:
        white = next((white for white in WHITES if high <= white), 0)
        dimmest = white // 16
    if not (0 <= low <= high <= white) or 0 < high < dimmest:
        problem = f"its 16- or 32-bit values, from {low:g} to {high:g}, fill no usual range"
        raise Rejected("bad_image", f"{problem}; save it with 8 bits")
    return Image.fromarray((values / (white / 255)).round().astype(np.uint8))


class Header(NamedTuple):
    stored_size: tuple[int, int]  # width and height, before any turning
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        """That of the decoded image."""
        width, height = self.stored_size
        return (height, width) if self.orientation in SIDEWAYS else (width, height)


def header(image: str | bytes) -> Header:
    """Of a URL or a file's content, without decoding it."""
    file = files.open_binary(image) if isinstance(image, str) else io.BytesIO(image)
    with file, naming(image if isinstance(image, str) else ""), _rejecting_damage():
        opened = Image.open(file, formats=FORMATS)
        tags = Image.Image.getexif(opened)  # a PNG's own method decodes it
        is_tiff = opened.format == "TIFF"  # whose size Pillow may have turned already
        stored_size = (tags[TIFF_WIDTH], tags[TIFF_HEIGHT]) if is_tiff else opened.size
        orientation = tags.get(EXIF_ORIENTATION, UPRIGHT)
        return Header(stored_size, orientation if orientation in range(1, 9) else UPRIGHT)


def whole(url: str) -> files.Range:
    """The one request that reads a remote image, or enough of it to refuse it."""
    return url, 0, MAX_BYTES + 1


def read_encoded(url: str) -> bytes:
    """An image file's content, unless that is too large."""
    if not files.is_local(url):
        content = files.read_bytes(*whole(url))
        _require_small(url, len(content))
        return content
    with files.open_binary(url) as file:
        size = file.seek(0, io.SEEK_END)
        _require_small(url, size)
        file.seek(0)
        return file.read()


def _require_small(url: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Rejected("too_large", f"{url} has over {MAX_BYTES >> 20} MiB")


def read(url: str, least_side: int = 0) -> Image.Image:
    content = read_encoded(url)
    with naming(url):
        return decode(content, least_side)


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Puts the image's name into a rejection."""
    try:
        yield
    except Rejected as rejected:
        raise Rejected(rejected.reason, f"{url}: {rejected.detail}" if url else rejected.detail) from None


def encode(image: Image.Image) -> bytes:
    """As a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def centre_square(image: Image.Image, size: int) -> np.ndarray:
    """CLIP's geometry, a bicubic resize of the short side and a centre crop, as uint8 (3, size, size)."""
    short_side = min(image.size)
    longest_side = 16 * short_side  # a thinner strip, resized whole, could fill the memory
    if max(image.size) > longest_side:
        image = _centre_crop(image, min(image.width, longest_side), min(image.height, longest_side))
    width = int(size * image.width / short_side)
    height = int(size * image.height / short_side)
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    square = _centre_crop(resized, size, size)
    return np.asarray(square).transpose(2, 0, 1)


def _centre_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
