"""From a command line, a YAML file, a preset and a checkpoint to a script's `Config`; and --help."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..console import say
from ..errors import UserError, blame
from ..formats import files, text
from . import checkpoints, effects, exports, fields, folders, kinds

T = TypeVar("T")

SWITCH_OR_TEXT = "bool|str"  # the kind of an old flag that may stand alone, as "true", or be given a text
ANSWERING = ("predict", "embed")  # the modes that write --output, and nothing in a run's folder
NO_FOLDER = "runs/.none"  # their --out_dir if they name weights instead: no run is found there, and none is made
REPEATABLE = ("eos_token_id", "text", "images")  # lists to which a repeated flag adds; otherwise the last one wins
MAP_HEADING = "\nMap of this file"  # --help shows a script's docstring up to here


@dataclasses.dataclass
class OldFlag:
    """A flag of the original script that is not a field of the config."""

    field: str = ""  # the field that it sets
    value: Any = None  # for a switch: the value that the field gets
    kind: str = "bool"  # without a field: the type of its value, written as an annotation
    notice: str = ""  # without a field: why it has no effect. With neither, the recipe finds it among the settings
    refusal: str = ""  # without a field: what to use instead


def no_effect(names: str, notice: str, kind: str = "str") -> dict[str, OldFlag]:
    """Old flags, between spaces, that are accepted with a notice."""
    return {name: OldFlag(kind=kind, notice=notice) for name in names.split()}


def _kind_of(config: type, flag: OldFlag) -> kinds.Kind:
    if flag.field and flag.value is None:
        return fields.describe(config)[flag.field].kind
    return kinds.parse("str" if flag.kind == SWITCH_OR_TEXT else flag.kind, {})


def _all_flags(config: type, old: Mapping[str, OldFlag]) -> dict[str, OldFlag]:
    """Ours, each as another name for itself, and the old ones. A field hides an old flag of its name."""
    ours = {name: OldFlag(name) for name in fields.describe(config)}
    return {**ours, **{name: flag for name, flag in old.items() if name not in ours}}


def _suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"did you mean {prefix}{close[0]}?" if close else "see --help_all"


def typed_flags(config: type, old: Mapping[str, OldFlag], given: Mapping[str, Any], file: str = "") -> dict[str, Any]:
    """Flags or YAML keys, under new or old names, as typed values of fields."""
    known = _all_flags(config, old)
    settings = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        label = f"{file}: {key}" if file else f"--{key}"
        if name not in known:
            raise UserError(f"{label} is not a setting; {_suggest(name, known)}")
        flag = known[name]
        if flag.refusal:
            raise UserError(f"{label} is not supported; {flag.refusal}")
        if flag.notice:
            say(f"{label} has no effect: {flag.notice}")
            continue
        typed = kinds.convert(value, _kind_of(config, flag), label)
        if flag.value is None:
            settings[flag.field or name] = typed
        elif typed:
            settings[flag.field] = flag.value
    return settings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def _argument_options(config: type, flag: OldFlag) -> dict[str, Any]:
    """For argparse, which only collects words: `typed_flags` converts them, for flags and YAML alike."""
    kind = _kind_of(config, flag)
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "metavar": str(kind)}
    if kind.name == "bool" or flag.kind == SWITCH_OR_TEXT:
        options.update(nargs="?", const="true")
    elif kind.takes_several_words:
        options.update(nargs="*", action="extend" if flag.field in REPEATABLE else "store")
    return options


def _help(config: type, presets: Iterable[str], old: Mapping[str, OldFlag], about: str, everything: bool) -> str:
    """The starred flags or, for --help_all, every one; in the groups of the Config's source."""
    comments = fields.comments(config)
    everything = everything or not any(comment.is_starred for comment in comments.values())
    closing = [f"presets: {', '.join(presets)}", "A switch turns off as --flag=false."]
    if not everything:
        closing.append("These are the common flags. --help_all lists every one, the original script's included.")
    parser = _Parser(
        usage="%(prog)s [--flag value ...]",
        description=about.partition(MAP_HEADING)[0],
        epilog="\n".join(closing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    defaults = fields.as_json(config())
    groups = {}
    for name, flag in _all_flags(config, old).items():
        if name in defaults:
            comment = comments.get(name, fields.Comment())
            usage = comment.help + _facts(fields.describe(config)[name], defaults[name])
        else:
            comment = fields.Comment("The original script's flags")
            alias = f"the same as --{flag.field} {flag.value or ''}" if flag.field else "as in the original"
            usage = f"no effect: {flag.notice}" if flag.notice else flag.refusal or alias
        if everything or comment.is_starred:
            if comment.group not in groups:
                groups[comment.group] = parser.add_argument_group(comment.group)
            options = _argument_options(config, flag)
            groups[comment.group].add_argument(f"--{name}", help=usage.replace("%", "%%"), **options)
    return parser.format_help()


def _facts(flag: fields.Flag, default: Any) -> str:
    facts = [f"{', '.join(flag.only)} only"] if flag.only else []
    if default not in ("", None, []):
        facts.append(f"default: {default}")
    return f" ({'; '.join(facts)})" if facts else ""


def read_flag_file(url: str) -> dict[str, Any]:
    """A YAML file with its values as they were written, since only a flag's type tells what `no` or `007` means."""
    return text.read_yaml(url, as_text=True)


def parse_flags(
    config: type,
    presets: Iterable[str],
    old: Mapping[str, OldFlag],
    argv: Sequence[str] | None,
    about: str | None,
    read_config: Callable[[str], Mapping[str, Any]] = read_flag_file,
) -> dict[str, Any]:
    """The fields that the user set, in a YAML file or, winning over it, by flags."""
    known = _all_flags(config, old)
    parser = _Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--help_all", "--help-all", action="store_true")
    for name, flag in known.items():
        for spelling in {name, name.replace("_", "-")}:
            parser.add_argument(f"--{spelling}", dest=name, **_argument_options(config, flag))
    parsed, unknown = parser.parse_known_args(argv)
    if parsed.help or parsed.help_all:
        print(_help(config, presets, old, about or "", everything=parsed.help_all), end="")
        raise SystemExit(0)
    if unknown:
        word = unknown[0].split("=")[0]
        raise UserError(f"{word} is not a flag; {_suggest(word.lstrip('-'), known, '--')}")

    given = typed_flags(config, old, {name: words for name, words in vars(parsed).items() if name in known})
    if given.get("config"):
        with blame("config"):
            in_file = typed_flags(config, old, read_config(given["config"]), given["config"])
        given = {**in_file, **given}
    if given.get("preset") and given["preset"] not in presets:
        raise UserError(f"--preset cannot be {given['preset']!r}; choose from {', '.join(presets)}")
    if given.get("device", "").isdigit():
        say(f"--device {given.pop('device')} has no effect: each process takes the device of its local rank")
    effects.note_given(config, given)
    return given


def recipe_name(script: str) -> str:
    """What a script's default --out_dir is named after, so that a copy has its own: train_mine.py gives "mine"."""
    stem = Path(script).stem
    if stem.startswith("train_"):
        stem = stem[len("train_") :]
    return stem.replace("_", "-")


def default_folder(given: Mapping[str, Any], name: str, weights: Sequence[str] = (), stages: Sequence[str] = ()) -> str:
    """For a command without --out_dir. `weights` are further flags that name a whole model, as --init does."""
    first_choice = f"runs/{name}-{given.get('preset') or 'custom'}"
    starts = [*folders.STARTS, *weights]
    if given.get("mode") in ANSWERING and any(given.get(flag) for flag in starts):
        return NO_FOLDER
    return folders.choose_default(first_choice, given, starts, stages)


def stored_config(path: str | None) -> dict[str, Any]:
    """The flags of the newest checkpoint in a run's folder, or those of an export; empty if `path` is neither."""
    for folder in checkpoints.committed(path) if path else []:
        with suppress(checkpoints.Damaged):
            meta = checkpoints.read_meta(folder)
            # A demo's files lie in the cache, which may have moved. Paths are replaced as they stand in JSON.
            old_cache = json.dumps(f"{meta['cache']}/").rstrip('"')
            new_cache = json.dumps(f"{files.cache_dir()}/").rstrip('"')
            return json.loads(json.dumps(meta["config"]).replace(old_cache, new_cache))
    return exports.stored_flags(path)


def _require_same_recipe(config: type, path: str | None) -> None:
    """The weights of another recipe would be refused too, but late, and with a list of their tensors."""
    stored = stored_config(path)
    shapes = fields.named(config, "shape")
    if stored and shapes and not stored.keys() & shapes:
        script = exports.read(path).get("script")
        raise UserError(f"{path} was made by another recipe; use {f'{script}.py' if script else 'its own script'}")


def _taken_over(config: type, paths: Iterable[str | None], per_start: Sequence[str]) -> dict[str, Any]:
    """The flags of the first of some paths that has a checkpoint, but for those that hold for one start."""
    stored: dict[str, Any] = next(filter(None, map(stored_config, paths)), {})
    taken = {}
    for name, flag in fields.describe(config).items():
        if name in stored and flag.role != "per_start" and name not in per_start:
            needs_converting = stored[name] is not None and not flag.kind.survives_json
            taken[name] = kinds.convert(stored[name], flag.kind, f"--{name}") if needs_converting else stored[name]
    return taken


def _require_writable(out_dir: str) -> None:
    with blame("out_dir"):
        files.locate(out_dir)
        try:
            files.require_writable(out_dir)
        except UserError as error:
            hint = ". To use its weights, give it to --init" if checkpoints.committed(out_dir) else ""
            raise UserError(f"{error}{hint}") from None


def resolve_config(
    config: type[T],
    presets: Mapping[str, Mapping[str, Any]],
    given: Mapping[str, Any],
    name: str,
    inputs: Sequence[str] = (),
    model: Sequence[str] = (),
    per_start: Sequence[str] = (),
    beneath: Callable[[bool], Mapping[str, Any]] = lambda has_checkpoint: {},
    weights: Sequence[str] = (),
) -> T:
    """Defaults < preset < `given`, with what a checkpoint stored in between.

    Training takes only the model's flags from a checkpoint, and below the preset. The other modes take all, as does a
    command that names nothing but its folder. One that names no checkpoint and no data either is the demo.

    `inputs`, `model` and `per_start` add to the flags marked as `source`, as brought by --init and as `per_start`.
    `beneath(has_checkpoint)` replaces some of the defaults. `weights` is for `default_folder`.
    """
    starts = [given.get("resume_from_checkpoint"), given.get("init")]
    deciding = ["preset", "config", *fields.named(config, "source"), *inputs]
    if given.get("dry_run"):  # it needs no data
        deciding += fields.named(config, "pretrained")
    names_nothing = not any(starts) and not any(given.get(flag) for flag in deciding)
    preset = given.get("preset", "")
    if names_nothing and not stored_config(given.get("out_dir")):
        say("no preset, config, data or checkpoint was named: running --preset demo")
        preset = "demo"
        names_nothing = False
    out_dir = given.get("out_dir") or default_folder({**given, "preset": preset}, name, weights)
    if exports.read(out_dir):
        raise UserError(f"--out_dir {out_dir} is an export; give it to --init")
    if given.get("mode") in ANSWERING:
        _require_same_recipe(config, given.get("init") or out_dir)
    else:
        _require_writable(out_dir)

    stored = _taken_over(config, [out_dir, *starts], per_start)
    from_preset = {"preset": preset, **presets[preset]} if preset else {}
    if names_nothing or given.get("mode", "train") != "train":
        settings = {**from_preset, **stored}
    else:
        brought = [*fields.named(config, *fields.BROUGHT_BY_INIT), *model]
        settings = {**{flag: stored[flag] for flag in brought if flag in stored}, **from_preset}
    return config(**{**beneath(bool(stored)), **settings, **given, "out_dir": out_dir})
