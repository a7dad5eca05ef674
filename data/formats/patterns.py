"""The files that a brace pattern, a glob, a folder or a URL names."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..errors import UserError
from . import files

SUFFIXES = (".tar", ".tar.gz", ".tgz")  # of shards
MAX_NAMES = 1_000_000  # that a pattern may stand for

_BRACES = re.compile(
    r"""\{ (?P<low>\d{1,99}) \.\. (?P<high>\d{1,99}) \}    # {00..02}
    | \{ (?P<choices>[^{},]*,[^{}]*) \}                    # {a,b}
    """,
    re.VERBOSE,
)


def expand_braces(pattern: str) -> list[str]:
    """Expand `a-{00..02}.tar` and `{a,b}.tar` as a shell would."""
    _require_few([pattern])
    urls = []
    pending = [pattern]  # the next one is at the end
    while pending:
        name = pending.pop()
        braces = _BRACES.search(name)
        if not braces:
            urls.append(name)
            continue
        parts = braces["choices"].split(",") if braces["choices"] else _numbers(braces["low"], braces["high"])
        pending += [name[: braces.start()] + part + name[braces.end() :] for part in reversed(parts)]
    return urls


def _require_few(patterns: list[str]) -> None:
    """Counts the names without making them."""
    total = 0
    for pattern in patterns:
        count = 1
        rest = pattern
        while count <= MAX_NAMES and (braces := _BRACES.search(rest)):
            count *= braces["choices"].count(",") + 1 if braces["choices"] else _length(braces["low"], braces["high"])
            rest = rest[: braces.start()] + "0" + rest[braces.end() :]
        total += count
        if total > MAX_NAMES:
            raise UserError(f"{pattern[:200]} stands for over {MAX_NAMES:,} files; narrow its ranges and lists")


def _length(low: str, high: str) -> int:
    if int(high) < int(low):
        raise UserError(f"{{{low}..{high}}} is not a usable range; write it as {{0000..0099}}")
    return int(high) - int(low) + 1


def _numbers(low: str, high: str) -> list[str]:
    """From low to high. If either has a leading zero, all are padded to the same width."""
    _require_few([f"{{{low}..{high}}}"])  # a bound may itself have come out of braces
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in (low, high))
    width = max(len(low), len(high)) if is_padded else 0
    return [str(number).zfill(width) for number in range(int(low), int(high) + 1)]


def expand(pattern: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files named by a brace pattern, glob, folder or URL; several are joined with `::`.

    `is_wanted` chooses among the files of a folder or a glob.
    """
    if pattern.startswith("pipe:"):
        raise UserError("pipe: commands are not run; give the URL itself, such as s3://bucket/{000..099}.tar")
    parts = pattern.split("::")
    _require_few(parts)
    urls = []
    for part in parts:
        for url in expand_braces(part):
            urls += _files_at(url, is_wanted)
    return urls


def _files_at(url: str, is_wanted: Callable[[str], bool]) -> list[str]:
    if not url.endswith(SUFFIXES) and files.is_dir(url):
        found = [files.join(url, name) for name in files.names_in(url) if is_wanted(name)]
    elif re.search(r"[*?[]", url) and not files.exists(url):
        found = [match for match in files.glob(url) if is_wanted(match)]
    else:
        found = [url]
    if not found:
        wants_only_shards = not is_wanted("x.jsonl")
        kind = ".tar" if wants_only_shards else "data"
        raise UserError(f"no {kind} files in {url}; `python -m data.convert --help` shows how to make them")
    return found


def list_shards(pattern: str) -> list[str]:
    return expand(pattern, lambda name: name.endswith(SUFFIXES))
