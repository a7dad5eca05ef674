"""Sequences packed end to end into one row of tokens, so that no matrix product is spent on padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def join(arrays: Sequence[np.ndarray]) -> Tensor:
    """Integer arrays, possibly none, end to end."""
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))


def beside(values: Any, other: Tensor) -> Tensor:
    """An array from the host, on the device of `other`."""
    return torch.as_tensor(values).to(other.device, non_blocking=other.is_cuda)


class Ragged(NamedTuple):
    """Rows of different lengths, end to end. The lengths stay on the host, so that choosing rows needs no wait."""

    values: Tensor
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Ragged:
        values = torch.tensor([value for row in rows for value in row], dtype=torch.int64)
        return cls(values, np.array([len(row) for row in rows], np.int64))

    @classmethod
    def join(cls, *parts: Ragged) -> Ragged:
        return cls(torch.cat([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def places(self) -> np.ndarray:
        """Each value's place in its row."""
        return np.arange(self.lengths.sum()) - self.starts().repeat(self.lengths)

    def _take(self, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
        numbers = starts.repeat(lengths) + Ragged(self.values, lengths).places()
        return Ragged(self.values.index_select(0, beside(numbers, self.values)), lengths)

    def pick(self, rows: np.ndarray) -> Ragged:
        return self._take(self.starts()[rows], self.lengths[rows])

    def slice(self, start: Any, end: Any) -> Ragged:
        """row[start:end] of every row; either may be an array."""
        return self._take(self.starts() + start, np.zeros_like(self.lengths) + end - start)

    def heads(self) -> Tensor:
        return self.slice(0, 1).values

    def firsts(self) -> Ragged:
        """Place 0 in every row."""
        return Ragged(self.values.new_zeros(len(self.lengths), dtype=torch.int64), np.ones_like(self.lengths))

    def numbers(self, places: Ragged) -> Tensor:
        """Where some places in each row stand among the values."""
        return beside(self.starts().repeat(places.lengths), places.values) + places.values

    def sums(self) -> Tensor:
        rows = beside(np.arange(len(self.lengths)).repeat(self.lengths), self.values)
        return self.values.new_zeros(len(self.lengths)).index_add(0, rows, self.values)


class Runs(NamedTuple):
    """Consecutive runs of rows. Only attention needs them side by side, padded to the longest."""

    rows: Tensor  # (G, W): the rows of each run, the last one repeated as padding
    real: Tensor  # where the rows that are no padding stand among the G * W

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, first: int = 0) -> Runs:
        length = torch.tensor(list(lengths), dtype=torch.int64)[:, None]
        column = torch.arange(max(lengths, default=0))
        rows = first + length.cumsum(0) - length + column.minimum(length - 1)
        return cls(rows, (column < length).flatten().nonzero()[:, 0])

    def pad(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.real)
