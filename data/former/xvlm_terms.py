"""The attribute TERMS of train_xvlm.py's models: each released loss term, and the count that it is a mean over.

The script imports this file when it starts, so it imports nothing.
"""

from __future__ import annotations

RETRIEVAL = {"itc": "rows", "itm": "pairs"}
BOXES = {"bbox": "boxes", "giou": "boxes"}
BY_CLASS = {
    "Retrieval": RETRIEVAL,
    "Pretraining": {**RETRIEVAL, "mlm": "masks", **BOXES},
    "GeoText": {**RETRIEVAL, "bb": "boxes", "spatial": "related"},
    "BoxGrounding": BOXES,
    "VQA": {"vqa": "questions"},
    "NLVR": {"nlvr": "labels"},
    "NLVRDomain": {"ta": "rows"},
    "Captioning": {"caption": "targets"},
    "SelfCritical": {"caption": "targets", "scst": "rows", "reward": "rows"},
}


class _Terms:
    def __get__(self, _: object, model_class: type) -> dict[str, str]:
        names = [ancestor.__name__ for ancestor in model_class.__mro__]
        return next((BY_CLASS[name] for name in names if name in BY_CLASS), {})


def keep_table(base_class: type) -> None:
    type.__setattr__(base_class, "TERMS", _Terms())
