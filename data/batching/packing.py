"""Sequences packed end to end into one row of tokens, so that no matrix product is spent on padding.

Shapes: N values in all, R rows of a Ragged, G runs, W the length of the longest run.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def join(arrays: Sequence[np.ndarray]) -> Tensor:
    """Integer arrays end to end. There may be none."""
    empty = np.zeros(0, np.int64)
    return torch.from_numpy(np.concatenate([empty, *arrays]))


def beside(values: ArrayLike, other: Tensor) -> Tensor:
    """An array from the host, as a tensor on the device of `other`."""
    return torch.as_tensor(values).to(other.device, non_blocking=other.is_cuda)


class Ragged(NamedTuple):
    """Rows of different lengths, end to end: [[5, 6, 7], [8, 9]] has the values [5, 6, 7, 8, 9] and lengths [3, 2].

    The examples below are of these two rows. The lengths stay on the host, so that choosing rows never waits for a GPU.
    """

    values: Tensor  # (N, ...)
    lengths: np.ndarray  # (R,)

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Ragged:
        values = list(itertools.chain.from_iterable(rows))
        lengths = [len(row) for row in rows]
        return cls(torch.tensor(values, dtype=torch.int64), np.array(lengths, np.int64))

    @classmethod
    def join(cls, *parts: Ragged) -> Ragged:
        """The rows of all parts, in order."""
        values = torch.cat([part.values for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(values, lengths)

    def starts(self) -> np.ndarray:
        """Where each row starts among the values: [0, 3]."""
        return self.lengths.cumsum() - self.lengths

    def places(self) -> np.ndarray:
        """Each value's place in its row: [0, 1, 2, 0, 1]."""
        return _places(self.lengths)

    def _take(self, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
        """New rows, each a stretch of the values."""
        numbers = starts.repeat(lengths) + _places(lengths)
        values = self.values.index_select(0, beside(numbers, self.values))
        return Ragged(values, lengths)

    def pick(self, rows: np.ndarray) -> Ragged:
        """The rows with these numbers, which may repeat."""
        return self._take(self.starts()[rows], self.lengths[rows])

    def slice(self, start: int | np.ndarray, end: int | np.ndarray) -> Ragged:
        """row[start:end] of every row. A bound is one number for all rows, or an array with a number for each."""
        lengths = np.zeros_like(self.lengths) + end - start  # (R,)
        return self._take(self.starts() + start, lengths)

    def heads(self) -> Tensor:
        """Each row's first value: [5, 8]."""
        return self.slice(0, 1).values

    def firsts(self) -> Ragged:
        """The place of each row's first value, in the form that `numbers` takes: [[0], [0]]."""
        zeros = self.values.new_zeros(len(self.lengths), dtype=torch.int64)
        return Ragged(zeros, np.ones_like(self.lengths))

    def numbers(self, places: Ragged) -> Tensor:
        """Where some places in each row stand among the values: [[0, 2], [1]] gives [0, 2, 4]."""
        row_starts = self.starts().repeat(places.lengths)
        return beside(row_starts, places.values) + places.values

    def sums(self) -> Tensor:
        """Each row's sum: [18, 17]."""
        row_of_value = np.arange(len(self.lengths)).repeat(self.lengths)  # (N,)
        zeros = self.values.new_zeros(len(self.lengths))  # (R,)
        return zeros.index_add(0, beside(row_of_value, self.values), self.values)


def _places(lengths: np.ndarray) -> np.ndarray:
    starts = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) - starts.repeat(lengths)


class Runs(NamedTuple):
    """Consecutive runs of a packed tensor's rows. Only attention needs them side by side, padded to the longest.

    Runs of the lengths [3, 2] have the rows [[0, 1, 2], [3, 4, 4]], and `real` is [0, 1, 2, 3, 4].
    """

    rows: Tensor  # (G, W): the rows of each run, its last one repeated as padding
    real: Tensor  # (N,): where the rows that are no padding stand among the G * W

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, first: int = 0) -> Runs:
        """Runs of these lengths, beginning at row `first`."""
        length = torch.tensor(list(lengths), dtype=torch.int64)[:, None]  # (G, 1)
        start = first + length.cumsum(0) - length  # (G, 1)
        column = torch.arange(max(lengths, default=0))  # (W,)
        rows = start + column.minimum(length - 1)  # (G, W)
        is_real = column < length  # (G, W)
        return cls(rows, is_real.flatten().nonzero()[:, 0])

    def pad(self, x: Tensor) -> Tensor:
        """From packed rows to (G, W, ...)."""
        padded = x.index_select(0, self.rows.flatten())  # (G * W, ...)
        return padded.unflatten(0, self.rows.shape)

    def unpad(self, x: Tensor) -> Tensor:
        """From (G, W, ...) back to (N, ...)."""
        return x.flatten(0, 1).index_select(0, self.real)
