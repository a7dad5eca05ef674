"""Image files as scraped, decoded to RGB by one policy.

EXIF orientation is applied, transparency is laid over white, an animation gives its first frame, 16-bit values are
divided by 257, and a truncated file is refused instead of padded.
"""

from __future__ import annotations

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from ..errors import Rejected, first_line
from . import files

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 << 20
EXTENSIONS = ("jpg", "png", "jpeg", "webp", "gif", "bmp", "tif", "tiff")
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # told by content; Pillow's other decoders stay unused
EXIF_ORIENTATION = 0x0112  # the number of the tag
UPRIGHT = 1  # its value if the image needs no turning


def is_image_name(name: str) -> bool:
    return files.extension(name) in EXTENSIONS


def among(members: dict[str, bytes]) -> bytes:
    """The image among the members of a shard's sample."""
    for extension in EXTENSIONS:
        if extension in members:
            return members[extension]
    raise Rejected("missing_member", f"no image among .{', .'.join(members)}")


def decode(content: bytes, least_side: int = 0) -> Image.Image:
    """With `least_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, but with no side shorter than that."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # bad EXIF blocks, and Pillow's own size warning
            return _to_rgb(_load_upright(content, least_side))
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
    if image.mode.startswith("I"):  # 16-bit grey
        grey = np.asarray(image) / 257  # 65535 becomes 255
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
    try:
        return decode(content, least_side)
    except Rejected as rejected:
        raise Rejected(rejected.reason, f"{url}: {rejected.detail}") from None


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
