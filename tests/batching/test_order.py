import numpy as np
import pytest

from data.batching.order import Order, Tally, check_corruption, draw
from data.errors import Rejected, UserError


def test_every_pass_is_a_new_permutation_whatever_the_order_of_asking():
    rng = np.random.RandomState(0)
    for seed in range(20):
        counts = [*rng.randint(0, 9, rng.randint(1, 12)), 15]
        order = Order(counts, seed, window=3)
        total = sum(counts)
        everything = []
        for shard, count in enumerate(counts):
            everything += [(shard, index) for index in range(count)]

        passes = []
        for epoch in (0, 1, 2**40):
            passes.append([order.locate(epoch * total + offset) for offset in range(total)])
        assert all(sorted(one) == everything for one in passes)
        assert passes[0] != passes[1]

        fresh = Order(counts, seed, window=3)
        for position in rng.permutation(2 * total).tolist():
            epoch, offset = divmod(position, total)
            assert fresh.locate(position) == passes[epoch][offset]


def test_the_order_of_stored_runs_does_not_change():
    assert [Order([3, 0, 4], seed=1).locate(position) for position in range(4)] == [(2, 2), (0, 0), (0, 1), (2, 3)]


def test_resampling_draws_evenly_with_replacement():
    order = Order([10, 30], 0, resample=True)
    drawn = [order.locate(position) for position in range(2000)]
    assert len(set(drawn[:40])) < 40 == len(set(drawn))
    assert np.mean([shard for shard, _ in drawn]) == pytest.approx(0.75, abs=0.04)


def test_a_replacement_moves_no_other_position():
    def load(shard, index, rng):
        if shard == 0 or index % 9 == 0:  # a whole window is bad, too
            raise Rejected("bad_image", f"{shard}/{index}")
        return shard, index, rng.rand()

    order = Order([2, 20, 20], 3, window=1)
    tally = Tally()
    drawn = [draw(order, position, load, tally) for position in range(42)]
    backwards = [draw(order, position, load, Tally()) for position in reversed(range(42))]
    assert drawn == backwards[::-1]
    replaced = [place for place, (shard, index, _) in enumerate(drawn) if (shard, index) != order.locate(place)]
    assert len(replaced) == 2 + 6
    assert tally.counts["samples"] == 42
    assert tally.counts["skipped_bad_image"] >= 8
    assert len(tally.notes) == 5


def test_a_source_where_nothing_passes_ends_with_the_reasons():
    def load(*_):
        raise Rejected("no_image", "threshold")

    with pytest.raises(UserError, match=r"\d+ no_image.*threshold"):
        draw(Order([5], 0), 0, load, Tally())


def test_only_corrupt_samples_count_against_the_limit():
    check_corruption({"samples": 10, "filtered_no_image": 9000, "skipped_bad_json": 9}, 0.25)
    check_corruption({"samples": 2, "skipped_bad_json": 2}, 0.25)  # too few to tell
    with pytest.raises(UserError, match="400 of 1000"):
        check_corruption({"samples": 600, "skipped_bad_json": 400}, 0.25)
