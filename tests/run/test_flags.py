"""A line of a Config is all there is to a flag: its type, range, marker and help."""

from __future__ import annotations

import dataclasses
import enum
import typing
from pathlib import Path

import pytest

from data.errors import UserError
from data.run import checkpoints, fields, flags, kinds
from data.run.fields import fixed, inherited, option, per_start, shape, source
from data.run.kinds import Amount, Count, Share


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


Rate = float


def parsed(annotation, *words):
    config = dataclasses.make_dataclass("Config", [("x", annotation, None)], namespace={"__module__": __name__})
    config.__module__ = __name__
    return flags.parse_flags(config, [], {}, ["--x", *words], "")["x"]


@pytest.mark.parametrize(
    ("annotation", "words", "expected"),
    [
        ("Optional[int]", ["3"], 3),
        ("typing.Optional[int]", ["none"], None),
        ("None | float", ["1e-4"], 1e-4),
        ("Optional[bool]", [], True),
        ("Union[int, float, None]", ["0.5"], 0.5),
        ("int | str", ["auto"], "auto"),
        ("int | list[int]", ["1", "2"], [1, 2]),
        ("int | list[int]", ["1"], 1),
        ("tuple[float, float]", ["0.9", "0.95"], (0.9, 0.95)),
        ("Tuple[float, float]", ["0.9,0.95"], (0.9, 0.95)),
        ("tuple[int, ...]", ["(1, 2,", "3)"], (1, 2, 3)),
        ("tuple[str, int]", ["a,b", "2"], ("a,b", 2)),
        ("Optional[Tuple[int, int]]", ["None"], None),
        ("tuple", ["1", "0.5"], (1, 0.5)),
        ("List[str]", ["a b", "007"], ["a b", "007"]),
        ("Sequence[float]", [], []),
        ("dict[str, float]", ["a=1", "b=2"], {"a": 1.0, "b": 2.0}),
        ("Literal[1, 2]", ["2"], 2),
        ("Literal['a', 'b'] | None", ["b"], "b"),
        ("Path", ["a/b"], Path("a/b")),
        ("Colour", ["blue"], Colour.BLUE),
        ("Rate", ["2"], 2.0),
        ("'int'", ["2"], 2),
        # As a script has them without `from __future__ import annotations`
        (int, ["2"], 2),
        (typing.Optional[int], ["2"], 2),
        (typing.Tuple[int, int], ["1", "2"], (1, 2)),
        (list[float] | None, ["1"], [1.0]),
        (Path, ["a"], Path("a")),
        (Colour, ["red"], Colour.RED),
    ],
)
def test_any_ordinary_annotation_works(annotation, words, expected):
    assert repr(parsed(annotation, *words)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "words", "message"),
    [
        ("tuple[int, int]", ["1"], "--x takes 2 values, not 1"),
        ("tuple[int, int]", ["1", "b"], "--x must be a whole number, not 'b'"),
        ("int | float", ["b"], "--x must be int|float"),
        ("Colour", ["green"], "choose from red, blue"),
        ("dict[str, int]", ["a"], "pairs of name=value"),
        ("UserError", ["a"], "Config.x: a flag cannot have the type UserError"),
        ("Callable[[int], int]", ["a"], "Config.x: a flag cannot have the type"),
    ],
)
def test_what_does_not_fit_is_named(annotation, words, message):
    with pytest.raises(UserError) as error:
        parsed(annotation, *words)
    assert message in str(error.value)


def test_yaml_values_are_typed_alike():
    assert kinds.convert([0.9, "1e-3"], kinds.parse("tuple[float, float]", {}), "") == (0.9, 1e-3)
    assert kinds.convert({"a": "2"}, kinds.parse("Dict[str, int]", {}), "") == {"a": 2}


@dataclasses.dataclass
class Config:
    # The run. More about it
    preset: str = ""  # * named settings
    mode: str = per_start("train")  # what to do
    out_dir: str = per_start("")  # * a folder, 100% yours
    init: str = per_start("")  # weights

    # Model
    train_data: str = source("")  # rows
    sizes: tuple[Count, Count] = shape((1, 2))  # * the é sizes
    home: Path = inherited(Path("a"))  # a place
    colour: Colour = fixed(Colour.RED, only="paint draw")  # a colour
    share: Share | None = option(0.5, least=0.1)  # a share
    decay: Amount = option(0.0, below=1)  # a decay


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": (1, 0)}, "--sizes must be at least 1, not 0"),
        ({"share": 1.5}, "--share must be between 0 and 1, not 1.5"),
        ({"share": 0.05}, "--share must be at least 0.1, not 0.05"),
        ({"decay": -1}, "--decay must be at least 0, not -1"),
        ({"decay": 1}, "--decay must be below 1, not 1"),
    ],
)
def test_ranges(changes, message):
    fields.check_ranges(Config(share=None))
    with pytest.raises(UserError, match=message):
        fields.check_ranges(Config(**changes))


def test_markers_decide_what_a_checkpoint_hands_on(tmp_path):
    then = Config(mode="other", sizes=(3, 4), home=Path("b"), colour=Colour.BLUE, decay=0.5)
    checkpoints.write(str(tmp_path / "run"), {}, {"config": fields.as_json(then), "cache": "/nowhere"})
    given = {"init": str(tmp_path / "run"), "out_dir": str(tmp_path / "new")}
    training = flags.resolve_config(Config, {}, given, "mine")
    assert training == Config(**given, sizes=(3, 4), home=Path("b"))
    evaluating = flags.resolve_config(Config, {}, {**given, "mode": "eval"}, "mine")
    assert evaluating == dataclasses.replace(then, **given, mode="eval")
    assert fields.values(then, *fields.UNCHANGEABLE, variant="draw") == {"sizes": [3, 4], "home": "b", "colour": "blue"}
    assert fields.named(Config, "fixed", variant="sing") == []


def help_text(capsys, flag):
    with pytest.raises(SystemExit) as ended:
        flags.parse_flags(Config, ["demo"], {"rows": flags.OldFlag("train_data")}, [flag], "About\n\nMap of this file")
    assert ended.value.code == 0
    return capsys.readouterr().out


def test_help_shows_the_starred_flags_in_their_groups(capsys):
    short = help_text(capsys, "--help")
    shown = [line.split()[0] for line in short.splitlines() if line.startswith("  --") or line.endswith(":")]
    assert shown == ["The", "--preset", "--out_dir", "Model:", "--sizes"]
    assert "The run:" in short and "100% yours" in short and "the é sizes (default: [1, 2])" in short
    assert "About" in short and "Map" not in short and "*" not in short


def test_help_all_shows_every_flag(capsys):
    whole = help_text(capsys, "--help_all")
    assert all(f"--{field.name} " in whole for field in dataclasses.fields(Config))
    assert "the same as --train_data" in whole and "paint, draw only" in whole
