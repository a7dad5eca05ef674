"""The picture on which boxes were drawn, against the one that is read: it may be resized, or turned by EXIF."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import boxes
from ..console import say
from ..errors import Rejected, UserError
from . import images


class Frame(NamedTuple):
    """Carries boxes from a picture of the `stated` size to the decoded image, which has `size`."""

    stated: tuple[float, float]
    size: tuple[int, int]
    orientation: int = images.UPRIGHT  # the turn that the boxes still need

    @property
    def is_same(self) -> bool:
        return self.stated == self.size and self.orientation == images.UPRIGHT

    def box(self, box: boxes.Box) -> boxes.Box:
        """In the decoded image's pixels. A detector's score stays behind it."""
        if self.is_same:
            return box
        corners = boxes.upright(boxes.to_corners(box, *self.stated), self.orientation)
        return [*boxes.from_corners(corners, *self.size), *box[4:]]


def stated_size(row: dict[str, Any], prefix: str = "") -> tuple[float, float] | None:
    """A row's "width" and "height". Some tools write them as text, or as 0 if they do not know them."""
    try:
        width, height = float(row[f"{prefix}width"]), float(row[f"{prefix}height"])
    except (KeyError, TypeError, ValueError):
        return None
    return (width, height) if width > 0 and height > 0 else None


def same_shape(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether one size is the other one scaled, give or take the rounding of its sides."""
    (width, height), (large_width, large_height) = sorted([tuple(a), tuple(b)], key=max)
    return abs(width * large_height - height * large_width) <= max(large_width, large_height)


def frame_of(header: images.Header, stated: tuple[float, float] | None, name: str, stretched: bool = False) -> Frame:
    """Rejects an image of another shape than is stated, unless it is known to be `stretched` and not cropped."""
    if stated is None or stated == header.size:
        return Frame(header.size, header.size)
    if stated == header.stored_size:
        return Frame(stated, header.size, header.orientation)
    if same_shape(stated, header.size):
        return Frame(stated, header.size)
    if same_shape(stated, header.stored_size):
        return Frame(stated, header.size, header.orientation)
    if stretched:
        return Frame(stated, header.size)
    real = f"{header.size[0]} x {header.size[1]}"
    raise Rejected("wrong_size", f"{name} is {real}, but its boxes are for {stated[0]:g} x {stated[1]:g}")


class Fitter:
    """`frame_of` for the images of one data set. It names the first image of each kind that needs a word."""

    def __init__(self, stretched: bool = False) -> None:
        self.stretched = stretched
        self.said: set[str] = set()
        self.headers: dict[str, images.Header] = {}  # by URL

    def frame(self, image: str | bytes, stated: tuple[float, float] | None, name: str = "") -> Frame:
        """`image` is a URL, or a file's content with a `name`."""
        name = name or str(image)
        if isinstance(image, str) and image not in self.headers:
            self.headers[image] = images.header(image)
        header = self.headers[image] if isinstance(image, str) else images.header(image)
        frame = frame_of(header, stated, name, self.stretched)
        if frame.orientation != images.UPRIGHT:
            self.warn(name, "is turned by its EXIF tag and its stated size is not, so its boxes are turned with it")
        elif not frame.is_same:
            self.warn(name, "has another size than is stated, so its boxes are scaled to it")
        elif header.orientation != images.UPRIGHT and (stated is None or header.size == header.stored_size):
            self.warn(name, "is turned by its EXIF tag; its boxes are taken to be for the upright picture")
        return frame

    def fitted(self, image: str | bytes, row: dict[str, Any], box: boxes.Box, name: str) -> Frame:
        """For a benchmark or a task's file, where a wrong size is an error. Damage is left to whoever reads it."""
        try:
            frame = self.frame(image, stated_size(row), name)
        except Rejected as rejected:
            if rejected.reason == "wrong_size":
                raise UserError(f"{rejected.detail}; use the original images, or convert with --stretched") from None
            return Frame((0, 0), (0, 0))
        self.check_inside(frame.box(box), frame.size, name)
        return frame

    def check_inside(self, box: boxes.Box, size: Sequence[int], name: str) -> None:
        if boxes.is_far_outside(box, *size):
            self.warn(name, "has a box that reaches far outside it; was it resized, or is the box not x, y, w, h?")

    def warn(self, name: str, problem: str) -> None:
        if problem not in self.said:
            self.said.add(problem)
            say(f"warning: {name} {problem} (further such images are not named)")
