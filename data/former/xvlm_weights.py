"""data.xvlm, when it was one module."""

from .. import mae
from ..xvlm.original import (
    CLIP,
    DERIVED,
    DROPPABLE,
    HEADS,
    LAYER,
    LAYOUTS,
    TIED,
    State,
    adapt,
    from_original,
    layout_of,
    rename,
    resize_window,
    to_original,
)
