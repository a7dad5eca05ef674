"""How fast a run goes on one rank, and what holds it back."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from ..batching import loader
from ..batching.order import Tally
from ..console import rank, say
from ..formats import files
from . import effects, fields, meters
from .fields import AnyConfig

COUNT_EVERY = 101  # steps between counts of the FLOPs, which slow a step down; a prime, to meet every kind of step
PROFILED_STEPS = 3
WARM_UP_STEPS = 2  # of a start, in which workers start and blocks are compiled
SMALL_PASS = 8  # samples; a pass with fewer leaves most of any device idle


class Pace:
    """Call `begin_update` and `end_update` around each update, and `end_step` after the last one of a step."""

    def __init__(self, cfg: AnyConfig, device: torch.device, first_step: int) -> None:
        self.cfg = cfg
        self.device = device
        self.first_step = first_step
        self.counting = ExitStack()
        self.counters: dict[int, meters.FlopCounter] = {}  # by step
        self.profile: meters.Profile | None = None
        self.profile_from = min(first_step + WARM_UP_STEPS, cfg.steps - 1) if getattr(cfg, "profile", False) else None
        self.seconds_in_all = 0.0
        self.seconds_waiting = 0.0
        self.notices: set[str] = set()

    def begin_update(self, step: int) -> None:
        if (step - self.first_step) % COUNT_EVERY == 0:
            self.counting.enter_context(self.counters.setdefault(step, meters.FlopCounter()))
        if step == self.profile_from and rank() == 0 and not self.profile:
            self.profile = meters.Profile(self.device)

    def end_update(self, step: int, seconds: float, waited: float, tallies: Sequence[Tally]) -> None:
        """`waited` is the part of its `seconds` that was spent on getting the batches. There is a tally for each."""
        self.counting.close()
        if step == self.first_step:
            self._notice_small_passes(tallies)
        if step >= self.first_step + WARM_UP_STEPS:
            self.seconds_in_all += seconds
            self.seconds_waiting += waited
            self._notice_waiting()

    def end_step(self, steps_done: int) -> None:
        if self.profile_from is not None and steps_done >= min(self.profile_from + PROFILED_STEPS, self.cfg.steps):
            self.close()

    def close(self) -> None:
        self.counting.close()
        if self.profile:
            self.profile.finish(files.join(self.cfg.out_dir, "profile.json"))
            self.profile = None

    def flops(self) -> float:
        """Of a step on this rank: the mean of those that were counted. 0 if none was, as on an IPU."""
        return statistics.mean(counter.total for counter in self.counters.values()) if self.counters else 0.0

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self.notices:
            self.notices.add(topic)
            say(f"note: {message}")

    def _notice_waiting(self) -> None:
        share = self.seconds_waiting / self.seconds_in_all
        if share < 0.5 or self.seconds_waiting < 1:
            return
        if self.cfg.workers < loader.cores():
            advice = f"Raise --workers from {self.cfg.workers}"
        else:
            advice = f"More --workers than its {loader.cores()} CPUs would not help: give each rank more CPUs"
        if not getattr(self.cfg, "fast_decode", True):
            advice += ", or add --fast_decode"
        self._say_once("data", f"the run waits for data {share:.0%} of the time. {advice}")

    def _notice_small_passes(self, tallies: Sequence[Tally]) -> None:
        if len(tallies) < 2:
            return
        samples = sum(tally.counts["samples"] for tally in tallies) / len(tallies)
        has_room = meters.peak_memory(self.device) < meters.capacity(self.device) / 3
        if samples < SMALL_PASS and has_room:
            sizes = fields.stated(self.cfg, "BatchSize", among=effects.read(type(self.cfg))) or "the batch size"
            self._say_once(
                "passes",
                f"an update takes {len(tallies)} small passes (samples in each: {samples:.3g}), and the memory has "
                f"room for larger ones, which are faster. Raise {sizes}; with --global_batch the update stays the same",
            )
