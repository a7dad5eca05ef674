"""Short texts that stand for the content of data or weights in a checkpoint, so that a change is noticed."""

from __future__ import annotations


class Fingerprint(str):
    """Stored as its text. `former` is the weaker one that release 0.1.0 stored for the same content."""

    former: str

    def __new__(cls, text: str, former: str = "") -> Fingerprint:
        fingerprint = super().__new__(cls, text)
        fingerprint.former = former
        return fingerprint
