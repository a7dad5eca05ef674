"""Other projects' pickles of plain data, read without running any of their code."""

from __future__ import annotations

import io
import pickle
import re
from typing import IO, TYPE_CHECKING, Any

from ..errors import UserError, first_line
from . import files

if TYPE_CHECKING:
    import numpy as np


class Restricted(pickle.Unpickler):
    """Builds only the classes and functions whose full names match ALLOWED. Latin-1 reads Python 2's pickles."""

    ALLOWED = r"collections\.(defaultdict|OrderedDict|Counter)|(__builtin__|builtins)\.(float|int|list|set|dict)"

    def __init__(self, file: IO[bytes], encoding: str = "latin-1") -> None:
        super().__init__(file, encoding=encoding)

    def find_class(self, module: str, name: str) -> Any:
        if not re.fullmatch(self.ALLOWED, f"{module}.{name}"):
            raise pickle.UnpicklingError(f"unsupported global {module}.{name}")
        return super().find_class(module, name)


class _Arrays(Restricted):
    """Builds numpy's arrays and torch's tensors."""

    ALLOWED = (
        r"collections\.OrderedDict"
        r"|_codecs\.encode"
        r"|numpy\.(ndarray|dtype)"
        r"|numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)"
        r"|torch\._utils\._rebuild_tensor_v2"
    )

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.storage" and name == "_load_from_bytes":
            return _load_storage
        return super().find_class(module, name)


def _load_storage(content: bytes) -> Any:
    """Stands in for torch's own function, which would unpickle `content` without restriction."""
    import torch

    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def array(content: bytes) -> np.ndarray:
    """A pickled tensor or array of two dimensions, as a numpy array."""
    try:
        value = _Arrays(io.BytesIO(content)).load()
        if hasattr(value, "detach"):  # a tensor
            value = value.detach().float().numpy()
        return value.reshape(len(value), value.shape[1])  # fails unless it is a table
    except Exception as error:  # a damaged pickle raises nearly anything
        raise UserError(f"not a pickled table of numbers: {first_line(error)}") from None


def read(url: str) -> Any:
    """A pickle of lists, dicts, numbers and text."""
    content = files.read_bytes(url)
    try:
        return Restricted(io.BytesIO(content)).load()
    except Exception as error:  # a damaged pickle raises nearly anything
        raise UserError(f"cannot load {url}: {first_line(error)}; only plain data is unpickled") from None
