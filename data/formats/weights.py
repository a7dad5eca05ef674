"""Other projects' weight files and transformers models, loaded without running their code."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import pathlib
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..console import say
from ..errors import UserError, first_line, some
from . import files, pickles

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
HARMLESS = [argparse.Namespace, pathlib.PosixPath]  # what training scripts save beside their weights


class _Unpickler(pickles.Restricted):
    ALLOWED = (
        r"collections\.OrderedDict|argparse\.Namespace|pathlib\.PosixPath"
        r"|torch\._utils\._rebuild_(tensor_v2|parameter)|torch\.(Size|b?float\d+|u?int\d+)"
    )


def _unpickle(file: IO[bytes]) -> Any:
    if hasattr(torch.serialization, "safe_globals"):
        with torch.serialization.safe_globals(list(HARMLESS)):
            return torch.load(file, map_location="cpu", weights_only=True)
    restricted = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda f, **k: _Unpickler(f, **k).load())
    is_zip = file.read(2) == b"PK"  # an older torch's list cannot be extended, and it is safe for this format only
    file.seek(0)
    if not is_zip:
        raise pickle.UnpicklingError("not in torch.save's zip format")
    return torch.load(file, map_location="cpu", pickle_module=restricted)


def read(url: str) -> dict[str, Any]:
    """A safetensors file, or a torch.save of tensors and plain values, told apart by content."""
    with files.open_binary(url) as file:
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                return safetensors.torch.load(file.read())
            content = _unpickle(io.BufferedReader(file))  # type: ignore[type-var]
        except Exception as error:  # a damaged pickle raises nearly anything
            unsafe = "unsupported global" in str(error).lower()
            reason = "it holds Python objects, which are never unpickled" if unsafe else "it is damaged, or not weights"
            raise UserError(f"cannot load {url}: {reason}. Give a .safetensors file or a saved state dict") from None
    if not isinstance(content, dict):
        raise UserError(f"{url} holds a {type(content).__name__}, not a state dict")
    return content


def state_in(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The weights in a training script's file, in float32 and without DDP's prefix."""
    state = content["model"] if isinstance(content.get("model"), dict) else content
    tensors = {re.sub(r"^module\.", "", str(name)): t for name, t in state.items() if isinstance(t, torch.Tensor)}
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def model_file(name: str, choices: Sequence[str], offline: bool) -> str:
    """The first of some files that a model has, given by folder or hub name."""
    found = next(filter(files.exists, (files.join(name, file) for file in choices)), "")
    if found:
        return found
    if files.exists(name):
        raise UserError(f"{name} holds no {choices[0]}")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".pth", ".pt", ".th", ".bin", ".safetensors")):
        raise UserError(f"{name} does not exist")
    for file in choices:
        try:
            from huggingface_hub import hf_hub_download

            return hf_hub_download(name, file, local_files_only=offline)
        except Exception as error:  # hub and network errors share no base class
            problem = first_line(error)
    raise UserError(f"{name} does not exist here, and cannot be downloaded: {problem}")


def write(url: str, state: Any) -> None:
    with files.create(url) as file:
        torch.save(state, file)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Around a call that loads `name` from a folder or the hub: any failure becomes a short error."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if name.startswith(("/", "./", "../")) and not os.path.exists(name):
        raise UserError(f"{name} does not exist")
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # hub, network, config and remote-code errors share no base class
        hint = ". If you trust its code, add --trust_remote_code" if "trust_remote_code" in str(error) else ""
        raise UserError(f"cannot load {name}: {first_line(error)}{hint}") from None


def pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """A transformers model in float32, none of whose weights were left random (a pooler aside)."""
    options["use_kernels"] = False  # or on a GPU transformers fetches code from the hub, and runs it
    with loading(name):
        model, info = auto_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
    missing = sorted(key for key in info["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(f"{name} lacks weights that {type(model).__name__} needs: {some(missing, 3)}")
    return model


def preprocessing(name: str, local_files_only: bool) -> dict[str, Any]:
    """A transformers vision model's image size, mean and standard deviation, as far as it states them."""
    from transformers.utils import cached_file

    with loading(name):
        options = {"local_files_only": local_files_only, "_raise_exceptions_for_missing_entries": False}
        path = cached_file(name, "preprocessor_config.json", _raise_exceptions_for_connection_errors=False, **options)
    config = json.loads(files.read_bytes(path)) if path else {}
    size = config.get("crop_size") if config.get("do_center_crop", True) else None
    size = size or config.get("size")
    stated = {
        "size": size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size,
        "mean": config.get("image_mean"),
        "std": config.get("image_std"),
    }
    return {key: value for key, value in stated.items() if value}


def fingerprint(weights: Iterable[Tensor]) -> str:
    """A short hash of frozen weights, which checkpoints leave out. Reads a sample of each tensor; ignores names."""
    digests = []
    for p in weights:
        sample = p.detach().flatten()[:: max(1, p.numel() // 256)].float().cpu().numpy()
        digests.append(hashlib.sha256(sample.tobytes()).digest())
    return "weights " + hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:12]


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], required: Iterable[str], source: str, partial: bool = False
) -> set[str]:
    """Copy weights into a model that is not yet sharded. Returns the frozen ones that changed: checkpoints need them.

    Missing (of `required`), unknown and mis-shaped tensors are an error, or with `partial` are listed and left out.
    """
    own = model.state_dict()
    misshaped = {name for name in weights if name in own and weights[name].shape != own[name].shape}
    problems = {
        "missing": sorted(set(required) - set(weights)),
        "unexpected": sorted(set(weights) - set(own)),
        "mis-shaped": [f"{n} is {list(weights[n].shape)}, not {list(own[n].shape)}" for n in sorted(misshaped)],
    }
    report = "; ".join(f"{kind}: {some(names, 999 if partial else 3)}" for kind, names in problems.items() if names)
    if report and not partial:
        raise UserError(
            f"{source} does not fit the model ({report}). Match its flags, or with --init add --init_partial"
        )
    if report:
        say(f"not loaded from {source} ({report})")
    fitting = {name: tensor for name, tensor in weights.items() if name in own and name not in misshaped}
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad and name in fitting]
    changed = {name for name in frozen if not torch.equal(own[name], fitting[name].to(own[name].dtype))}
    model.load_state_dict(fitting, strict=False)
    return changed


def require_place(names: Iterable[str], layout: str) -> None:
    """For an export: `names` are the trained tensors for which the other project's layout has no place."""
    if names := sorted(names):
        raise UserError(
            f"{layout} has no place for {some(names)}, so an export would be another model than the one trained. "
            "Use the run's checkpoint, or teach the recipe's original.py in data/ where these go"
        )
