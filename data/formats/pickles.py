"""Other projects' pickles of plain data, read without running any of their code."""

from __future__ import annotations

import io
import pickle
import re
from typing import IO, Any

from ..errors import UserError, first_line
from . import files


class Restricted(pickle.Unpickler):
    ALLOWED = r"collections\.(defaultdict|OrderedDict|Counter)|(__builtin__|builtins)\.(float|int|list|set|dict)"

    def __init__(self, file: IO[bytes], encoding: str = "latin-1") -> None:
        super().__init__(file, encoding=encoding)

    def find_class(self, module: str, name: str) -> Any:
        if not re.fullmatch(self.ALLOWED, f"{module}.{name}"):
            raise pickle.UnpicklingError(f"unsupported global {module}.{name}")
        return super().find_class(module, name)


class _Arrays(Restricted):
    ALLOWED = (
        r"collections\.OrderedDict|_codecs\.encode|numpy\.(ndarray|dtype)|torch\._utils\._rebuild_tensor_v2"
        r"|numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)"
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("torch.storage", "_load_from_bytes"):
            return super().find_class(module, name)
        import torch

        return lambda content: torch.load(io.BytesIO(content), "cpu", weights_only=True)  # torch's own is unrestricted


def array(content: bytes) -> Any:
    """A pickled tensor or array of two dimensions, as a numpy array."""
    try:
        value = _Arrays(io.BytesIO(content)).load()
        value = value.detach().float().numpy() if hasattr(value, "detach") else value
        return value.reshape(len(value), value.shape[1])
    except Exception as error:  # a damaged pickle raises nearly anything
        raise UserError(f"not a pickled table of numbers: {first_line(error)}") from None


def read(url: str) -> Any:
    content = files.read_bytes(url)
    try:
        return Restricted(io.BytesIO(content)).load()
    except Exception as error:  # a damaged pickle raises nearly anything
        raise UserError(f"cannot load {url}: {first_line(error)}; only plain data is unpickled") from None
