"""Sequences packed end to end into one row of tokens, so that no matrix product is spent on padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def join(arrays: Sequence[np.ndarray]) -> Tensor:
    """Integer arrays, possibly none, end to end."""
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))


class Runs(NamedTuple):
    """Consecutive runs of rows. Only attention needs them side by side, padded to the longest."""

    rows: Tensor  # (G, W): the rows of each run, the last one repeated as padding
    real: Tensor  # where the rows that are no padding stand among the G * W

    @classmethod
    def of(cls, lengths: Sequence[int], first: int = 0) -> Runs:
        length = torch.tensor(list(lengths), dtype=torch.int64)[:, None]
        column = torch.arange(max(lengths, default=0))
        rows = first + length.cumsum(0) - length + column.minimum(length - 1)
        return cls(rows, (column < length).flatten().nonzero()[:, 0])

    def pad(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.real)
