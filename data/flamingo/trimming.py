"""--trim_head: which tokens the training data has as targets, and a model's record of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..console import track
from ..errors import Rejected, blame
from .samples import IGNORE
from .streams import Reader, Stream

STATE_NAME = "trimmed.is_kept"  # in a model's state dict
NEVER = -1e4  # the logit of a token that is not kept. It is finite, since padding is multiplied away


def targets_in(streams: Sequence[Stream], reader: Reader) -> list[int]:
    """Reads every record once, and decodes no image."""
    found: set[int] = set()
    for stream in streams:
        places = map(stream.order.locate, track(range(stream.order.total), "collecting tokens"))
        with blame(stream.flag):
            for shard, index in places:
                with suppress(Rejected):  # training names and counts it
                    _, members = stream.shards.read(shard, index)
                    found.update(reader.tokenized(stream.name, members, None).labels.tolist())
    return sorted(found - {IGNORE})


class TrimmedHead(nn.Module):
    """The K of the head's V rows over which the softmax runs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.is_kept = nn.Buffer(torch.zeros(size, dtype=torch.bool))  # (V,): this is what is saved
        self.tokens: Tensor = nn.Buffer(torch.arange(size), persistent=False)  # (K,)
        self.place_of: Tensor = nn.Buffer(torch.arange(size), persistent=False)  # (V,): a token's place among those

    def keep(self, tokens: Iterable[int]) -> None:
        """These as well as those of loaded weights."""
        self.is_kept[list(tokens)] = True
        self.tokens = self.is_kept.nonzero()[:, 0]
        self.place_of = self.is_kept.cumsum(0) - 1

    def mask(self) -> np.ndarray:
        return self.is_kept.cpu().numpy()

    def rows(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return weight.index_select(0, self.tokens), None if bias is None else bias[self.tokens]

    def spread(self, logits: Tensor) -> Tensor:
        """(..., K) -> (..., V)."""
        return logits.new_full((*logits.shape[:-1], len(self.is_kept)), NEVER).index_copy_(-1, self.tokens, logits)
