"""Which flags a command was given, and which it has read. One that is given and never read had no effect."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..console import say
from . import fields
from .fields import AnyConfig

BOOKKEEPERS = ("dataclasses", fields.__name__)  # modules that read every flag, to copy or to store it

# By Config class, for the latest command.
_given: dict[type, set[str]] = defaultdict(set)
_read: dict[type, set[str]] = defaultdict(set)


def note_given(config: type, names: Iterable[str]) -> None:
    """A command begins."""
    _given[config] = set(names)
    _read[config] = {"preset", "config"}  # they have done their work before there is a Config


def note_used(config: type, *names: str) -> None:
    """For flags that take effect otherwise than as attributes of a Config, as while the command line is resolved."""
    _read[config].update(names)


def read(config: type) -> set[str]:
    return _read[config]


@contextmanager
def watching(config: Any) -> Iterator[None]:
    """Note every attribute that is read from an instance of a Config class."""

    def get_and_note(cfg: object, name: str) -> Any:
        if sys._getframe(1).f_globals.get("__name__") not in BOOKKEEPERS:
            _read[config].add(name)
        return object.__getattribute__(cfg, name)

    config.__getattribute__ = get_and_note
    try:
        yield
    finally:
        del config.__getattribute__


def report(cfg: AnyConfig) -> None:
    """Call once the command has done all its work."""
    unused = _given[type(cfg)] - _read[type(cfg)]
    listed = [f"--{name}" for name in vars(cfg) if name in unused]
    if listed:
        say(f"note: {', '.join(listed)} had no effect on this command; --help_all says what each flag is for")


def changes(cfg: AnyConfig, then: Mapping[str, Any], all_given: bool) -> str:
    """For a message: the model's flags that differ from a stored config; with `all_given`, the command's flags too."""
    config: type = type(cfg)
    compared = set(fields.named(config, *fields.BROUGHT_BY_INIT))
    if all_given:
        compared |= _given[config] - set(fields.named(config, "per_start"))
    now = {name: value for name, value in fields.as_json(cfg).items() if name in compared and value is not None}
    changed = [name for name in now if then.get(name, now[name]) != now[name]]
    return ", ".join(f"--{name} is {now[name]!r} and not {then[name]!r}" for name in changed)
