"""The ways in which input can be wrong, and the names under which rejected samples are counted."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Fixed lists, so that every rank reduces the same vector of counts.
CORRUPT = ("bad_image", "bad_text", "bad_json", "missing_member", "too_large", "truncated_shard")
FILTERED = ("no_image", "too_few_images", "single_image", "empty", "no_phrase", "no_room")


class UserError(Exception):
    """Something the user can fix. The message names the flag or file and is shown without a traceback."""


class Rejected(Exception):
    """One sample is unusable. `reason` is one of CORRUPT (damaged) or FILTERED (sound, but unwanted)."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def some(names: list[str], limit: int = 6) -> str:
    """`a, b, c and 4 more`."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


@contextmanager
def blame(flag: str) -> Iterator[None]:
    """Put the flag's name in front of any UserError raised while its value is used, unless that names a flag."""
    try:
        yield
    except (UserError, Rejected) as error:
        raise UserError(str(error) if str(error).startswith("--") else f"--{flag}: {error}") from None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, Rejected) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
