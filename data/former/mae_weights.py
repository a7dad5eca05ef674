"""data.mae, when it was one module."""

from ..batching import crops
from ..errors import UserError
from ..formats import files, text, weights
from ..formats.vit import (
    HUB_BLOCK_NAMES,
    HUB_NAMES,
    HUB_QKV,
    OTHER_SPELLINGS,
    from_transformers,
    resize_positions,
    to_transformers,
)
from ..mae.original import ACTIVATIONS, HUB_CONFIG, RELEASED_HEADS, Checkpoint, moments, read, write_transformers
