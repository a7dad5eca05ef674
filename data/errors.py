"""The ways in which input can be wrong, and the names under which rejected samples are counted."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The reasons for rejecting a sample. The lists are fixed, so that every rank reduces the same vector of counts.
CORRUPT = ("bad_image", "bad_text", "bad_json", "missing_member", "too_large", "truncated_shard")
FILTERED = ("no_image", "too_few_images", "single_image", "empty", "no_phrase", "no_room")


class UserError(Exception):
    """Something the user can fix. The message names the flag or file and is shown without a traceback."""


class Rejected(Exception):
    """One sample is unusable. `reason` is one of CORRUPT (damaged) or FILTERED (sound, but unwanted)."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line[:300]


def some(names: list[str], limit: int = 6) -> str:
    """The first `limit` names for a message, as in `a, b, c and 4 more`."""
    shown = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit} more"
    return shown


@contextmanager
def blame(flag: str) -> Iterator[None]:
    """Around the use of a flag's value: puts the flag's name before any error that does not start with a flag."""
    try:
        yield
    except (UserError, Rejected) as error:
        message = str(error)
        if not message.startswith("--"):
            message = f"--{flag}: {message}"
        raise UserError(message) from None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Around a whole program: an error that the user can fix is printed, and the exit status is 1."""
    try:
        yield
    except (UserError, Rejected) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
        raise SystemExit(130) from None
