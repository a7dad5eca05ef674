"""The examples in the docstrings of packing.py."""

import numpy as np
import torch

from data.batching.packing import Ragged, Runs

ROWS = Ragged.of([[5, 6, 7], [8, 9]])


def as_lists(ragged):
    return [row.tolist() for row in ragged.values.split(ragged.lengths.tolist())]


def test_places_in_ragged_rows():
    assert ROWS.starts().tolist() == [0, 3]
    assert ROWS.places().tolist() == [0, 1, 2, 0, 1]
    assert as_lists(ROWS.firsts()) == [[0], [0]]
    assert ROWS.numbers(Ragged.of([[0, 2], [1]])).tolist() == [0, 2, 4]


def test_values_of_ragged_rows():
    assert ROWS.heads().tolist() == [5, 8]
    assert ROWS.sums().tolist() == [18, 17]
    assert as_lists(ROWS.pick(np.array([1, 1, 0]))) == [[8, 9], [8, 9], [5, 6, 7]]
    assert as_lists(ROWS.slice(1, ROWS.lengths)) == [[6, 7], [9]]
    assert as_lists(Ragged.join(ROWS, Ragged.of([[], [1]]))) == [[5, 6, 7], [8, 9], [], [1]]


def test_runs_are_padded_with_their_last_row():
    runs = Runs.of([3, 2])
    assert runs.rows.tolist() == [[0, 1, 2], [3, 4, 4]]
    assert runs.real.tolist() == [0, 1, 2, 3, 4]

    packed = torch.arange(10, 16)
    later = Runs.of([2, 3], first=1)
    assert later.pad(packed).tolist() == [[11, 12, 12], [13, 14, 15]]
    assert later.unpad(later.pad(packed)).tolist() == [11, 12, 13, 14, 15]
