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


def is_image_name(name: str) -> bool:
    return name.rpartition(".")[2].lower() in EXTENSIONS


def among(members: dict[str, bytes]) -> bytes:
    """The image of a shard's sample."""
    image = next((members[extension] for extension in EXTENSIONS if extension in members), None)
    if image is None:
        raise Rejected("missing_member", f"no image among .{', .'.join(members)}")
    return image


def decode(content: bytes, least_side: int = 0) -> Image.Image:
    """With `least_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as long as both sides keep that."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # bad EXIF blocks, and Pillow's own size warning
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:  # only the header has been read
                raise Image.DecompressionBombError
            if least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            return _to_rgb(ImageOps.exif_transpose(image) if image.getexif().get(0x0112, 1) != 1 else image)
    except Image.DecompressionBombError:
        raise Rejected("too_large", f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Rejected("bad_image", "not an image") from None
    except Exception as error:  # decoders raise nearly anything on damaged input
        raise Rejected("bad_image", first_line(error)) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def whole(url: str) -> files.Range:
    """The one request that reads a remote image, or enough of it to refuse it."""
    return url, 0, MAX_BYTES + 1


def read_encoded(url: str) -> bytes:
    if not files.is_local(url):
        content = files.read_bytes(*whole(url))
        if len(content) > MAX_BYTES:
            raise Rejected("too_large", f"{url} has over {MAX_BYTES >> 20} MiB")
        return content
    with files.open_binary(url) as file:
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise Rejected("too_large", f"{url} has over {MAX_BYTES >> 20} MiB")
        file.seek(0)
        return file.read()


def read(url: str, least_side: int = 0) -> Image.Image:
    content = read_encoded(url)
    try:
        return decode(content, least_side)
    except Rejected as rejected:
        raise Rejected(rejected.reason, f"{url}: {rejected.detail}") from None


def encode(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def centre_square(image: Image.Image, size: int) -> np.ndarray:
    """CLIP's geometry, a bicubic resize of the short side and a centre crop, as uint8 (3, size, size)."""
    short = min(image.size)
    if max(image.size) > 16 * short:  # a thin strip, resized whole, could fill the memory
        image = _centre(image, *(min(side, 16 * short) for side in image.size))
    width, height = (int(size * side / short) for side in image.size)
    return np.asarray(_centre(image.resize((width, height), Image.Resampling.BICUBIC), size, size)).transpose(2, 0, 1)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
