import gzip
import io
import json
import os
import tarfile

import fsspec
import numpy as np
import pytest
from harness import fixture

from data.errors import Rejected, UserError
from data.formats import files, shards
from data.formats.shards import Shards, expand_braces, write_shards


def random_samples(seed, count):
    rng = np.random.RandomState(seed)
    samples = []
    for _ in range(count):
        extensions = ("jpg", "a.json")[: rng.randint(1, 3)]
        samples.append({extension: rng.bytes(rng.randint(0, 1500)) for extension in extensions})
    return samples


def contents(pattern):
    """Every sample, or the reason why it cannot be read."""
    source = Shards(str(pattern))
    found = []
    for shard, count in enumerate(source.counts):
        for index in range(count):
            try:
                _, members = source.read(shard, index)
                found.append(members)
            except Rejected as rejected:
                found.append(rejected.reason)
    return found


def test_braces():
    assert expand_braces("s-{08..10}.tar") == ["s-08.tar", "s-09.tar", "s-10.tar"]
    assert expand_braces("{a,b}/{9..10}") == ["a/9", "a/10", "b/9", "b/10"]
    with pytest.raises(UserError, match="range"):
        expand_braces("{0..99999999999}")


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "{}/*.tar", "{}/*", "{}/{{00000..00002}}.tar", "file://{}", "{0}/00000.tar::{0}/0000[12].tar"]
)
def test_ways_to_name_shards(tmp_path, form):
    folder = tmp_path / "mes données"
    samples = random_samples(0, 11)
    assert write_shards(samples, str(folder), 4) == 11
    (folder / "00000_stats.json").write_text("{}")
    assert contents(form.format(folder)) == samples
    assert len(list(folder.iterdir())) == 4  # indexes go to the cache


def test_shards_at_a_url():
    write_shards(random_samples(1, 5), "memory://bucket/train", 2)
    assert contents("memory://bucket/train") == contents("memory://bucket/train/*.tar") == random_samples(1, 5)


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_as_in_webdataset(tmp_path, tar_format):
    long = "./" + "é" * 60 + "/v1.0"
    names = [f"{long}/a.JPG", f"{long}/._a.jpg", f"{long}/a.txt", f"{long}/a.txt", "README", "b.seg.png"]
    with tarfile.open(tmp_path / "x.tar", "w", format=tar_format) as tar:
        tar.add(tmp_path, "folder.d", recursive=False)
        for number, name in enumerate(names):
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % number))
    assert contents(tmp_path) == [{"jpg": b"0", "txt": b"2"}, {"txt": b"3"}, {"seg.png": b"5"}]


def test_gzipped_shards_from_webdataset_are_unpacked_once(tmp_path, monkeypatch):
    with pytest.importorskip("webdataset").TarWriter(str(tmp_path / "0.tar.gz")) as writer:
        writer.write({"__key__": "k", "txt": "café", "jpg": b"x"})
    assert contents(tmp_path) == [{"txt": "café".encode(), "jpg": b"x"}]
    monkeypatch.setattr(gzip, "GzipFile", None)
    monkeypatch.setattr(shards, "_scan", None)
    assert len(contents(tmp_path)) == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_shard_cut_anywhere_gives_whole_samples_and_one_report(tmp_path, pack):
    samples = random_samples(2, 30)
    write_shards(samples, str(tmp_path), 99)
    whole = pack((tmp_path / "00000.tar").read_bytes())
    anywhere = np.random.RandomState(0).randint(8000, len(whole) - 11000, 10)
    between_blocks = range(10240, 14000, 512)
    for size in [*anywhere, *between_blocks]:
        (tmp_path / f"{size}.tar").write_bytes(whole[:size])
        *good, last = contents(tmp_path / f"{size}.tar")
        assert good == samples[: len(good)] and len(good) > 1 and last == "truncated_shard"


def test_a_rewritten_shard_is_indexed_again(tmp_path):
    for seed in range(2):
        write_shards(random_samples(seed, 3), str(tmp_path), 9)
        assert contents(tmp_path) == random_samples(seed, 3)


def test_a_huge_member_is_refused_unread(tmp_path):
    member = tarfile.TarInfo("0.jpg")
    member.size = 1 << 40
    with open(tmp_path / "x.tar", "wb") as file:  # a sparse file: reading it would never end
        file.write(member.tobuf(tarfile.GNU_FORMAT))
        os.truncate(file.fileno(), member.size + 4096)
    assert contents(tmp_path) == ["too_large"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{}/none", "does not exist"),
        ("{}/*.tgz", "no .tar files"),
        ("{}/page.tar", "no samples"),
        ("pipe:cat {}", "not run"),
    ],
)
def test_patterns_that_give_nothing(tmp_path, pattern, message):
    (tmp_path / "page.tar").write_text("<html>404</html>")
    with pytest.raises(UserError, match=message):
        Shards(pattern.format(tmp_path))


def test_read_errors_are_retried_and_never_replace_a_sample(monkeypatch):
    write_shards(random_samples(0, 1), "memory://flaky", 1)
    source = Shards("memory://flaky")
    memory = type(fsspec.filesystem("memory"))
    read = memory.cat_file
    failures_left = 2

    def flaky(*args, **kwargs):
        nonlocal failures_left
        if failures_left:
            failures_left -= 1
            raise ConnectionResetError("reset")
        return read(*args, **kwargs)

    monkeypatch.setattr(memory, "cat_file", flaky)
    monkeypatch.setattr(files, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("NANORECIPES_OUTAGE_SECONDS", "0")
    assert source.read(0, 0)[1] == random_samples(0, 1)[0]
    failures_left = 3
    with pytest.raises(UserError, match="reset"):
        source.read(0, 0)


@pytest.mark.golden
def test_img2dataset_shards():
    folder = fixture("data", "task_samples", "img2dataset")
    statistics = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert Shards(str(folder)).counts == [stated["successes"] for stated in statistics]
    assert all(set(sample) == {"jpg", "json", "txt"} for sample in contents(folder))
