"""Shards, line files and folders that change, lie in any order, or are only half there."""

import gzip
import hashlib
import io
import json
import os
import random
import shutil
import tarfile
import time

import fsspec
import pytest

from data import convert
from data.errors import UserError
from data.formats import files, fingerprints, shards, splits
from data.formats.lines import Lines
from data.formats.shards import Shards, expand_braces, write_shards


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    yield "set" if request.param == "local" else f"memory://{tmp_path.name}/set"
    fsspec.filesystem("memory").store.clear()


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


def rewrite(url, content):
    """In place, and with the old date, as `cp -p` leaves it."""
    before = os.stat(url)
    time.sleep(0.02)  # the clock of a file system ticks
    with open(url, "wb") as file:
        file.write(content)
    os.utime(url, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_all(source):
    return [source.read(shard, index)[1] for shard, count in enumerate(source.counts) for index in range(count)]


def samples_of(members):
    files.write_bytes("0.tar", tar_of(members))
    return read_all(Shards("0.tar"))


# ---------------------------------------------------------------------------------------------------------------------
# Fingerprints


def test_a_fingerprint_follows_the_content_of_shards_and_not_their_place(folder):
    write_shards([{"txt": b"one"}, {"txt": b"two"}], folder, 9)
    before = Shards(folder).fingerprint()
    listing = hashlib.sha256(repr([("00000.tar", 10240, 2)]).encode()).hexdigest()[:12]
    assert before.former == f"2 samples in 1 shards ({listing})"

    files.write_bytes("moved/part.tgz", gzip.compress(files.read_bytes(f"{folder}/00000.tar")))
    assert Shards("moved").fingerprint() == before
    write_shards([{"txt": b"two"}, {"txt": b"one"}], folder, 9)
    after = Shards(folder).fingerprint()
    assert after != before and after.former == before.former


def test_a_manifest_states_the_content_and_one_without_digests_still_opens(capsys):
    write_shards([{"txt": b"one"}], "set", 9)
    convert.main(["manifest", "set", "set/manifest.jsonl"])
    before = Shards("set/manifest.jsonl").fingerprint()
    rewrite("set/00000.tar", tar_of([("000000000.txt", b"two")]))
    with pytest.raises(UserError, match="write the manifest again"):
        Shards("set/manifest.jsonl").read(0, 0)

    files.write_bytes("set/manifest.jsonl", b'{"url": "00000.tar", "size": 10240, "count": 1}')
    plain = Shards("set/manifest.jsonl")
    assert read_all(plain) == [{"txt": b"two"}] and plain.fingerprint() == before.former
    assert "no digests" in capsys.readouterr().out


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: content.replace(b"\n", b"\r\n")])
def test_a_fingerprint_follows_the_content_of_line_files(pack):
    files.write_bytes("a.jsonl", b'{"caption": "cat"}\n{"caption": "dog"}\n')
    files.write_bytes("b.jsonl", pack(files.read_bytes("a.jsonl")))
    before = Lines(["a.jsonl"], False).fingerprint()
    other = Lines(["b.jsonl"], False)
    assert other.fingerprint() == before and other.record(0, 1)[1] == {"caption": "dog"}
    rewrite("a.jsonl", b'{"caption": "cat"}\n{"caption": "hog"}\n')
    assert Lines(["a.jsonl"], False).fingerprint() != before


def test_files_are_read_once_and_a_sample_says_that_it_is_one(folder, monkeypatch):
    urls = [f"{folder}/{number}" for number in range(6)]
    for url in urls:
        files.write_bytes(url, url[-1].encode() * 100)
    before = fingerprints.of_files(6, urls.__getitem__)
    with monkeypatch.context() as patched:
        patched.setattr(files, "read_bytes", None)
        assert fingerprints.of_files(6, urls.__getitem__) == before and "sampled" not in before
    time.sleep(0.02)
    files.write_bytes(urls[5], b"5" * 99 + b"!")
    assert fingerprints.of_files(6, urls.__getitem__) != before
    monkeypatch.setattr(fingerprints, "LOCAL_FILES", 3)
    monkeypatch.setattr(fingerprints, "REMOTE_FILES", 3)
    assert "sampled from 3 files" in fingerprints.of_files(6, urls.__getitem__)


# ---------------------------------------------------------------------------------------------------------------------
# The cache


def test_a_shard_that_changes_during_a_run_stops_it_and_one_that_is_touched_does_not():
    files.write_bytes("0.tar", tar_of([("0.txt", b"one")]))
    source = Shards("0.tar")
    assert read_all(source) == [{"txt": b"one"}]
    rewrite("0.tar", tar_of([("0.txt", b"one")]))
    assert read_all(source) == [{"txt": b"one"}]
    rewrite("0.tar", tar_of([("0.txt", b"two")]))
    with pytest.raises(UserError, match="0.tar changed"):
        read_all(source)


@pytest.mark.parametrize("suffix", [".tar", ".index", ".json"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 1)])
def test_a_cleaned_cache_is_filled_again(tmp_path, suffix, harm):
    files.write_bytes("0.tgz", gzip.compress(tar_of([("0.txt", b"one"), ("1.txt", b"two")])))
    running = Shards("0.tgz")
    expected = read_all(running)
    for source in (lambda: Shards("0.tgz"), lambda: running):
        harm(next((tmp_path / "cache").rglob(f"*{suffix}")))
        assert read_all(source()) == expected


# ---------------------------------------------------------------------------------------------------------------------
# Tars as people make them


@pytest.mark.parametrize("seed", range(20))
def test_members_in_any_order_and_with_any_dots_find_each_other(seed):
    rng = random.Random(seed)
    forms = rng.sample(["{}", "{}.v2", "img.{}", "St. Louis {}", "a.b/{}_jpg.rf.x", "1.{}"], rng.randint(1, 3))
    keys = [form.format(number) for form in forms for number in range(rng.randint(1, 6))]
    members = [(f"{key}.{extension}", key.encode()) for key in keys for extension in ("jpg", "txt")]
    rng.shuffle(members)
    in_order = dict.fromkeys(content for _, content in members)
    assert samples_of(members) == [{"jpg": key, "txt": key} for key in in_order]


def test_scattered_members_are_fetched_ahead(folder):
    files.write_bytes(f"{folder}/0.tar", tar_of([("a.png", b"1"), ("b.png", b"2"), ("a.png.txt", b"3")]))
    source = Shards(folder)
    assert read_all(source) == [{"png": b"1", "txt": b"3"}, {"png": b"2"}]
    assert len(source.ranges([(0, 0)])) == (0 if files.is_local(folder) else 2)


def test_further_members_and_reused_keys_stay_as_in_webdataset():
    names = ["0.png", "0.seg.png", "1.png", "1.seg.png", "0.seg.png", "0.png"]
    found = samples_of([(name, b"%d" % number) for number, name in enumerate(names)])
    assert found == [{"png": b"0", "seg.png": b"1"}, {"png": b"2", "seg.png": b"3"}, {"png": b"5", "seg.png": b"4"}]


def test_tars_joined_by_cat_are_read_to_the_end():
    files.write_bytes("0.tar", tar_of([("0.txt", b"one")]) + tar_of([("1.txt", b"two")]))
    assert read_all(Shards("0.tar")) == [{"txt": b"one"}, {"txt": b"two"}]


def test_gzip_that_multiplies_or_fails_its_checksum_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FREE_GROWTH", 1 << 20)
    files.write_bytes("zeros.tgz", gzip.compress(bytes(1 << 20)) * 500)
    sound = gzip.compress(tar_of([("0.txt", b"one")]))
    files.write_bytes("flipped.tgz", sound[:-8] + bytes(4) + sound[-4:])
    for name, message in [("zeros.tgz", "times its size"), ("flipped.tgz", "checksum")]:
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            Shards(name)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("pattern", ["{0..9999}/{0..9999}.tar", "{a,b}" * 40, "::".join(["{1..999999}.tar"] * 2)])
def test_patterns_that_multiply_are_refused(pattern):
    with pytest.raises(UserError, match="stands for over 1,000,000 files"):
        Shards(pattern)


def test_a_long_pattern_that_does_not_multiply_is_expanded():
    assert expand_braces("{1..1}" * 2000) == ["1" * 2000]


# ---------------------------------------------------------------------------------------------------------------------
# Conversions


def test_a_killed_conversion_is_refused_however_it_is_named_and_can_be_run_again(folder):
    def samples():
        yield from [{"txt": b"old"}] * 5
        for name in files.names_in(folder):  # what a kill at this moment would leave
            left[name] = files.read_bytes(f"{folder}/{name}")
        raise KeyboardInterrupt

    left = {}
    with pytest.raises(KeyboardInterrupt):
        write_shards(samples(), folder, 2)
    assert not files.names_in(folder)
    for name, content in left.items():
        files.write_bytes(f"{folder}/{name}", content)
    for pattern in (folder, f"{folder}/*.tar", f"{folder}/{{00000..00001}}.tar"):
        with pytest.raises(UserError, match="only the start of a conversion"):
            Shards(pattern)

    files.write_bytes("rows.jsonl", json.dumps({"text": "new"}).encode())
    convert.main(["text", "rows.jsonl", folder])
    assert read_all(Shards(folder)) == [{"txt": b"new"}]


# ---------------------------------------------------------------------------------------------------------------------
# Splits


def splits_among(*names):
    shutil.rmtree("set", ignore_errors=True)
    for name in names:
        files.write_bytes(f"set/{name}/1.png", b"")
    return splits.in_folder("set")


@pytest.mark.parametrize("seed", range(20))
def test_splits_are_found_under_their_usual_names_in_any_case(seed):
    rng = random.Random(seed)
    kinds = [["train", "training"], ["val", "valid", "validation", "dev"], ["test"]]
    train, val, test = (rng.choice([str.lower, str.upper, str.title])(rng.choice(names)) for names in kinds)
    assert splits_among(train, val, test, ".git", "__MACOSX") == (f"set/{train}", f"set/{val}", (test,))


def test_classes_that_are_named_like_splits_stay_classes():
    assert splits_among("valid", "invalid") == ("set", "", ())
    assert splits_among("bus", "car", "ship", "plane", "train", "truck") == ("set", "", ())
    assert splits_among("val", "test") == ("", "set/val", ("test",))
    assert splits_among("train", "dev", "val") == ("set/train", "set/val", ("dev",))
