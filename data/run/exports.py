"""What makes an export stand alone, in every recipe. The weights beside it are in other projects' layouts.

    export/nanorecipes.json      the script, its flags, the labels, the preprocessing and the prompt format
    export/README.md             a model card
    export/pretrained/<flag>/    a copy of each pretrained part that was a local file or folder, and no name on the hub

A flag that points into the export is stored as a path from there, so the folder can move.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..formats import files, text
from ..formats.fingerprints import short_hash
from . import effects, fields
from .fields import AnyConfig

ABOUT = "nanorecipes.json"
FORMAT_VERSION = 1
WEIGHT_FILES = ("safetensors", "bin", "pt", "pth")
NEVER_READ = ("h5", "msgpack", "ot", "onnx", "tflite", "gguf")  # other frameworks' copies, in a clone from the hub

# ---------------------------------------------------------------------------------------------------------------------
# Reading


def read(path: str | None) -> dict[str, Any]:
    """An export's nanorecipes.json; empty if `path` is no export."""
    if not path or not files.exists(files.join(path, ABOUT)):
        return {}
    about = text.read_json(files.join(path, ABOUT))
    if not isinstance(about, dict) or not {"format_version", "script", "weights", "paths", "flags"} <= about.keys():
        raise UserError(f"{files.join(path, ABOUT)} is damaged; export the run again")
    if about["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was exported by a newer version; update nanorecipes")
    return about


def weights_in(path: str) -> str:
    """The file or folder with an export's weights. Any other path is returned as it is."""
    about = read(path)
    return files.join(path, about["weights"]) if about and about["weights"] != "." else path


def stored_flags(path: str | None) -> dict[str, Any]:
    """Empty if `path` is no export."""
    about = read(path)
    if not (path and about):
        return {}
    folder = os.path.abspath(files.locate(path).path) if files.is_local(path) else path
    pointed = {flag: _local(files.join(folder, name)) for flag, name in about["paths"].items()}
    return {**about["flags"], **pointed}


def _local(url: str) -> str:
    """transformers and open_clip read only local files, so a remote export's parts are fetched into the cache."""
    if files.is_local(url):
        return url
    versions = [[file, files.version(file)] for file in sorted(files.below(url))]
    folder = files.cache_dir() / "exports-1" / short_hash(ascii(versions).encode())
    if not files.is_whole(folder):
        with files.create_folder(folder) as draft:
            _copy(url, str(draft / files.basename(url)))
    return str(folder / files.basename(url))


# ---------------------------------------------------------------------------------------------------------------------
# Writing


def write(
    folder: str,
    cfg: AnyConfig,
    weights: str,
    summary: str,
    step: float | None = None,
    labels: Sequence[str] = (),
    preprocessing: Mapping[str, Any] | None = None,
    prompt_format: str = "",
    inside: Mapping[str, str] | None = None,
    without_weights: Sequence[str] = (),
    usage: str = "",
) -> None:
    """Call this last, on one rank. `weights` is what the recipe reads back, as a path within `folder`.

    `inside` gives flags the paths of what the recipe has written there. The pretrained parts `without_weights` are
    needed for their configs and tokenizers alone. `usage` is the model card's section on other libraries.
    """
    config: type = type(cfg)
    values = fields.as_json(cfg)
    paths = dict(inside or {})
    for flag in fields.named(config, "pretrained"):
        source = values[flag]
        if flag not in paths and source and isinstance(source, str) and files.exists(source):
            paths[flag] = f"pretrained/{flag}/{files.basename(os.path.abspath(source))}"
            left_out = NEVER_READ + WEIGHT_FILES if flag in without_weights else NEVER_READ
            _copy(source, files.join(folder, paths[flag]), left_out)

    left_behind = {*fields.named(config, "per_start", "source"), *paths, "image_root"}
    cache = json.dumps(f"{files.cache_dir()}/").strip('"')
    kept = {flag: value for flag, value in values.items() if flag not in left_behind and cache not in json.dumps(value)}
    effects.note_used(config, *kept)
    facts = {"step": step, "labels": list(labels), "preprocessing": preprocessing, "prompt_format": prompt_format}
    about = {
        "format_version": FORMAT_VERSION,
        "script": Path(getattr(sys.modules[config.__module__], "__file__", config.__module__)).stem,
        "weights": weights,
        **{name: fact for name, fact in facts.items() if fact},
        "paths": paths,
        "flags": kept,
    }
    on_hub = {flag: kept[flag] for flag in fields.named(config, "pretrained") if kept.get(flag)}
    files.write_bytes(files.join(folder, "README.md"), _card(about, summary, on_hub, usage).encode())
    text.write_json(files.join(folder, ABOUT), about)


def _copy(source: str, target: str, left_out: Sequence[str] = ()) -> None:
    """A file, or the files at the top of a folder but those with some suffixes: all that a model's loader reads."""
    if files.is_dir(source):
        for name in files.names_in(source):
            if files.extension(name) not in left_out and not files.is_dir(files.join(source, name)):
                _copy(files.join(source, name), files.join(target, name))
        return
    with files.open_binary(source) as theirs, files.create(target) as ours:
        shutil.copyfileobj(theirs, ours, files.BLOCK)


def save_pretrained(folder: str, *things: Any) -> None:
    """Configs, tokenizers and processors of transformers, to a folder that may be a URL."""
    with tempfile.TemporaryDirectory() as scratch:
        for thing in things:
            thing.save_pretrained(scratch)
        _copy(scratch, folder)


def _card(about: Mapping[str, Any], summary: str, on_hub: Mapping[str, Any], usage: str) -> str:
    script = about["script"]
    labels = about.get("labels", [])
    facts = {
        "Updates": about.get("step"),
        "Labels": ", ".join(map(str, labels[:20])) + (f" and {len(labels) - 20} more" if len(labels) > 20 else ""),
        "Preprocessing": about.get("preprocessing") and f"`{json.dumps(about['preprocessing'])}`",
        "Prompt format": about.get("prompt_format") and f"`{json.dumps(about['prompt_format'], ensure_ascii=False)}`",
        "Not in this folder, and loaded by name": ", ".join(
            f"`{name}`" for name in on_hub.values() if isinstance(name, str)
        ),
    }
    sections = [
        f"# {summary.rstrip('.')}",
        f"Trained with `{script}.py` of nanorecipes. `{ABOUT}` has every setting.",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact),
        "## Use",
        f'```python\nfrom nanorecipes.{script} import from_pretrained\n\nmodel = from_pretrained("THIS_FOLDER")\n```',
        "`--init THIS_FOLDER` gives it to the script, in any mode.",
        usage.strip(),
        "The licences of the pretrained models and of the training data apply to these weights.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
