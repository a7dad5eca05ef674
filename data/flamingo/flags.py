"""The flags of OpenFlamingo and CoVLM as ours, the flags that are left open, and the checks of several together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..batching.sources import is_shards
from ..console import say, world_size
from ..errors import UserError, blame
from ..run import effects, fields
from ..run.fields import AnyConfig
from ..run.flags import SWITCH_OR_TEXT, OldFlag, stored_config
from . import chats
from .samples import Vocabulary
from .streams import StreamKind, frequency

OLD_FLAGS = {
    "learning_rate": OldFlag("lr"),
    "logging_steps": OldFlag("log_every"),
    "report_to_wandb": OldFlag("wandb"),
    "delete_previous_checkpoint": OldFlag("keep_checkpoints", 1),
    "num_steps": OldFlag("steps"),
    "save_interval": OldFlag("save_every"),
    "checkpoint_activations": OldFlag("gradient_checkpointing"),
    "caption_shards": OldFlag(kind="str"),
    "batch_size_caption": OldFlag(kind="int"),
    "loss_multiplier_caption": OldFlag(kind="float"),
    "load_detection_head_weight": OldFlag(kind=SWITCH_OR_TEXT, notice="to start from some weights, see --init_partial"),
    "vis_embed_size": OldFlag(kind="int", notice="the tower decides"),
    "use_media_placement_augmentation": OldFlag(notice="the original refuses it"),
    "enhance_data": OldFlag(notice="the original refuses it"),
    "ddp": OldFlag("parallel", "ddp"),
    "fsdp": OldFlag("parallel", "fsdp"),
    "fsdp_sharding_strategy": OldFlag(kind='Literal["full", "hybrid"]'),
    "fsdp_use_orig_params": OldFlag(notice="FSDP2 always keeps the original parameters"),
    "local_rank": OldFlag(kind="int", notice="the local rank is read from the launcher's variables"),
    "horovod": OldFlag(refusal="start the script with torchrun, srun or mpirun instead"),
}
OWN_FLAGS = {"train_data": "laion_shards", "val_data": "val_laion_shards"}  # and what each is if it names shards
TOWERS = ("vision", "lm")  # that --unfreeze names
CHAT_FLAGS = {"chat_data": "chat_shards", "val_chat_data": "val_chat_shards"}
COVLM_RELEASE = {  # the names that only CoVLM's released script has, and ours for them
    "caption_shards": "laion_shards",
    "batch_size_caption": "batch_size_laion",
    "loss_multiplier_caption": "loss_multiplier_laion",
}
COVLM_SWITCHES = ("add_visual_token", "add_box", "use_format_v2", "expand")  # that script always works so


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """The originals' flags that are more than another name for one of ours."""
    if given.pop("fsdp_sharding_strategy", "") == "hybrid" and given.get("parallel") == "fsdp":
        given["parallel"] = "hybrid"
    if any(flag == "num_epochs" or flag.startswith("train_num_samples_") for flag in given):
        given.setdefault("steps", None)  # epochs win over a preset's steps
    if given.get("run_name"):
        given.setdefault("out_dir", given["run_name"])
    if given.get("unfreeze"):
        given["unfreeze"] = [tower for tower in TOWERS if {tower, "both"} & set(given["unfreeze"])]
    if given.get("chat_template"):
        with blame("chat_template"):
            given["chat_template"] = chats.read_template(given["chat_template"])
    return given


def _named_run(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of the run of ours that the command names, if any."""
    stored = (stored_config(given.get(flag)) for flag in ("out_dir", "resume_from_checkpoint", "init"))
    return next(filter(None, stored), {})


def chosen_arch(given: Mapping[str, Any], default: str) -> str:
    """--arch, or else that of the run that the command names."""
    return given.get("arch") or _named_run(given).get("arch", default)


def _with_detector(given: Mapping[str, Any], arch: str) -> dict[str, Any]:
    """CoVLM's released script has no switches for the detector, and always has one. So has a run on --train_data."""
    ours = {COVLM_RELEASE.get(flag, flag): value for flag, value in given.items()}
    telling = [flag for flag in COVLM_RELEASE if flag in given]
    if given.get("train_data") and not given.get("preset") and given.get("mode", "train") == "train":
        telling.append("train_data")
    switches = [flag for flag in COVLM_SWITCHES if flag not in given]
    lacks_detector = not given.get("add_visual_token", _named_run(given).get("add_visual_token", True))
    if arch != "grounded" or not telling or not switches or lacks_detector:
        return ours
    say(f"--{telling[0]} brings the switches of CoVLM's released script: --{' --'.join(switches)}")
    return {**ours, **dict.fromkeys(switches, True)}


def for_arch(config: type, given: Mapping[str, Any], arch: str, presets: Iterable[str]) -> dict[str, Any]:
    """Refuses what belongs to the other architecture, or leaves it out with a notice."""
    if given.get("preset", "demo") not in [*presets, ""]:
        raise UserError(f"--preset {given['preset']} is not one of --arch {arch}, which has {', '.join(presets)}")
    if given.get("run_name") and given["run_name"] == given.get("out_dir"):
        effects.note_used(config, "run_name")
    defaults = config()
    kept = {}
    for flag, value in _with_detector(given, arch).items():
        if fields.describe(config)[flag].applies_to(arch):
            kept[flag] = value
        elif arch == "grounded" or value == getattr(defaults, flag):  # CoVLM's script ignores many of OpenFlamingo's
            say(f"--{flag} has no effect with --arch {arch}")
            effects.note_used(config, flag)  # or it would be named again at the end
        else:
            raise UserError(f"--{flag} belongs to the grounded model; add --arch grounded")
    return kept


def for_own_files(config: type, given: Mapping[str, Any], arch: str = "openflamingo") -> dict[str, Any]:
    """--train_data and --val_data take the place of the data that a preset or a stored run names, and the reverse."""
    given = dict(given)
    for flag, shards_flag in {**CHAT_FLAGS, **OWN_FLAGS}.items():
        if given.get(shards_flag):
            given.setdefault(flag, "")
        if not given.get(flag):
            continue
        with blame(flag):
            names_shards = is_shards(given[flag])
        may_differ = flag in OWN_FLAGS and arch == "openflamingo" and not names_shards  # one may hold conversations
        if given.get(shards_flag) and not may_differ:
            content = "the images with captions" if flag in OWN_FLAGS else "the conversations"
            raise UserError(f"--{flag} and --{shards_flag} both name {content}; give one of them")
        given = {**{name: getattr(config(), name) for name in _replaced_by(flag, config, given)}, **given}
        if names_shards:
            given.update({shards_flag: given[flag], flag: ""})
        if flag == "train_data" and given.get("mode", "train") == "train":
            given = {"caption_prompt": "", "text_shots": 0, **given}  # it is to be asked as it was taught
    has_files = given.get("train_data") or given.get("chat_data") or given.get("val_data")
    asks_for_split = given.get("val_fraction") or given.get("val_split")
    if (given.get("laion_shards") or given.get("chat_shards")) and asks_for_split and not has_files:
        raise UserError("shards have no splits, and none of them can be held out; give other shards as --val_data")
    return given


def _replaced_by(flag: str, config: type, given: Mapping[str, Any]) -> list[str]:
    """The flags whose data a preset or a stored run no longer brings. --chat_data adds to the other streams."""
    named = [name for name in fields.named(config, "source") if name not in OWN_FLAGS]
    if flag == "train_data":
        return named
    if flag in CHAT_FLAGS:
        return [CHAT_FLAGS[flag]]
    held_out = [name for name in named if name.startswith(("val_", "eval_"))]
    return held_out if given.get("mode", "train") == "train" else [*held_out, "chat_data"]


def _lines_for_stream(name: str) -> dict[str, str]:
    """The flags that every stream needs, each with the rest of its line in Config."""
    return {
        f"{name}_shards": 'str = source("")',
        f"val_{name}_shards": 'str = source("")',
        f"{name}_max_tokens": "int = fixed(256, least=2)",
        f"batch_size_{name}": "Count = 128",
        f"loss_multiplier_{name}": "float = 1.0",
    }


def check_streams(config: type, table: Mapping[str, StreamKind]) -> None:
    """The script's table of streams and its Config must name the same streams."""
    known = fields.describe(config)
    for name, kind in table.items():
        if not (isinstance(kind, StreamKind) and callable(kind.read)):
            raise UserError(
                f'the stream {name!r} has no reader. Write its row as "{name}": StreamKind(function), '
                "with a function like read_caption in data/flamingo/samples.py"
            )
        missing = [f"{flag}: {line}" for flag, line in _lines_for_stream(name).items() if flag not in known]
        if missing:
            raise UserError(f"the stream {name!r} lacks flags. Add to Config: {'; '.join(missing)}")
    for flag in known:
        name = flag.removeprefix("val_").removesuffix("_shards")
        if flag.endswith("_shards") and name not in table:
            raise UserError(
                f'--{flag} has no reader. Add a row "{name}": StreamKind(function) to DATA_STREAMS, '
                "with a function like read_caption in data/flamingo/samples.py"
            )


def check_config(cfg: AnyConfig, streams: Iterable[str]) -> None:
    fields.check_ranges(cfg)
    if cfg.no_previsual and not cfg.no_visual:
        raise UserError("--no_previsual needs --no_visual")
    if cfg.cache_features and {"vision", "both"} & set(cfg.unfreeze):
        raise UserError("--cache_features needs a frozen tower, and --unfreeze trains it: its output would change")
    for flag in ("query_words", "absent_phrases"):
        if getattr(cfg, flag) and (cfg.no_visual or not cfg.add_visual_token):
            raise UserError(f"--{flag} needs a query after the phrase: --add_visual_token, without --no_visual")
    if cfg.mmc4_shards and cfg.mmc4_textsim_threshold > 1:
        say("warning: MMC4's similarities are cosines, so --mmc4_textsim_threshold should be near 0.24")
    for flag in ("eval_vqa", "eval_vqa_train"):
        if len(getattr(cfg, flag)) not in (0, 2):
            raise UserError(f"--{flag} takes two files: the questions, then the annotations")
    if cfg.mode == "train" and not cfg.dry_run:
        _require_data(cfg, streams)
    if cfg.mode == "train" and cfg.save_checkpoints_to_wandb and not cfg.wandb:
        raise UserError("--save_checkpoints_to_wandb needs --wandb")
    if cfg.mode == "train":
        _check_towers(cfg)
    names_a_model = cfg.init or cfg.resume_from_checkpoint or cfg.lm_path != type(cfg).lm_path
    if cfg.preset == "instruct" and not names_a_model and not stored_config(cfg.out_dir):
        raise UserError(
            "--preset instruct continues a run; give it as --init, or start anew with --lm_path and a tower"
        )


def _check_towers(cfg: AnyConfig) -> None:
    for tower in cfg.unfreeze:
        if getattr(cfg, f"lr_{tower}") == 0:
            raise UserError(f"--lr_{tower} 0 would train nothing; leave {tower} out of --unfreeze instead")
        if getattr(cfg, f"lr_{tower}") and not cfg.lr:
            raise UserError(f"--lr_{tower} follows the schedule of --lr, which must therefore be above 0")
    if cfg.lora and "lm" in cfg.unfreeze:
        say("note: with --unfreeze lm the whole language model trains, and not only the adapters of --lora")


def _require_data(cfg: AnyConfig, streams: Iterable[str]) -> None:
    """Some stream must join every update."""
    if cfg.train_data or cfg.chat_data:
        return
    choices = ["--train_data"]
    for name in streams:
        if getattr(cfg, f"{name}_shards") and frequency(cfg, name) == 1:
            return
        condition = f" with --{name}_freq 1" if hasattr(cfg, f"{name}_freq") else ""
        choices.append(f"--{name}_shards{condition}")
    raise UserError(f"nothing to train on: give {', '.join(choices[:-1])}, or {choices[-1]}")


def held_out_flags(config: type, streams: Iterable[str]) -> list[str]:
    """The flags that name something to evaluate."""
    training = ["train_data", "chat_data", *(f"{name}_shards" for name in streams)]
    return [flag for flag in fields.named(config, "source") if flag not in training]


def fill_in(cfg: AnyConfig, read_off: Mapping[str, Any], vocabulary: Vocabulary, tower_size: int) -> None:
    """The model's flags that were left as None. `read_off` has those that the original project's file implies."""
    values = {
        "cross_attn_every_n_layers": 1,
        "head_width": 256,
        "train_head_rows": not cfg.freeze_lm_embeddings,
        "vocab_size": vocabulary.size,
        "image_size": tower_size,
        **read_off,
    }
    for flag, value in values.items():
        if getattr(cfg, flag) is None:
            setattr(cfg, flag, value)
    chats.settle_template(cfg, vocabulary)
    least = max(vocabulary.added) + 1
    if cfg.vocab_size < least:
        raise UserError(f"--vocab_size must be at least {least}, not {cfg.vocab_size}")


def dashboard_keys(row: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """A row of the log as the originals' dashboards read it. `sizes` has each stream's samples in an update."""
    theirs = {"global_step": row["step"], "sample_num": row["samples"], "scale": row.get("loss_scale", 1.0)}
    if "total_laion_token" in row:  # CoVLM's
        theirs["loss_groundcaption"] = row["loss_laion"]
        theirs["loss_cls"] = 0.0
        theirs["total_token"] = row["total_laion_token"] + row.get("total_pile_token", 0)
    for name, their_name in [("laion", "laion"), ("mmc4", "c4")]:
        if name in sizes:
            speed = sizes[name] / row["step_time"]
            theirs[f"{their_name}_samples_per_second"] = speed
            theirs[f"{their_name}_samples_per_second_per_gpu"] = speed / world_size()
    return theirs
