"""Data and runs behind URLs: SeaweedFS's S3 server on loopback, fsspec's HDFS class, and a flaky store."""

import functools
import gc
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
import weakref
from pathlib import Path

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from harness import RECIPES, ROOT, Job, assert_identical, before_update, column, demo, evaluation, saved_steps

import common
from data import convert, shapes
from data.batching.order import Order, generator
from data.errors import UserError
from data.flamingo.demo import DEMO
from data.formats import files, shards
from data.mae.batches import Views
from data.mae.samples import Folder, Sharded
from data.run import locks

WEED = shutil.which("weed") or ROOT / ".venv-s3" / "bin" / "weed"
WEED_OPTIONS = [
    "-dir=.",
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=64",
    "-master.raftHashicorp",
    "-volume.max=20",
    "-s3",
    "-s3.port.iceberg=0",
    "-s3.config=s3.json",
]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


class S3:
    def __init__(self, folder):
        import s3fs

        self.folder = folder
        ports = free_ports(8)
        endpoint = f"http://127.0.0.1:{ports[0]}"
        self.port_options = []
        for part in ("s3", "master", "volume", "filer"):
            self.port_options.append(f"-{part}.port={ports.pop(0)}")
            self.port_options.append(f"-{part}.port.grpc={ports.pop(0)}")
        user = {"name": "t", "credentials": [{"accessKey": "test", "secretKey": "testtest"}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.variables = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "testtest",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
        }
        self.client = functools.partial(
            s3fs.S3FileSystem, key="test", secret="testtest", endpoint_url=endpoint, skip_instance_cache=True
        )

    def start(self):
        command = [WEED, "server", *WEED_OPTIONS, *self.port_options]
        log_path = self.folder / "log"
        with open(log_path, "a") as log:
            self.server = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while True:
            try:
                self.client().makedirs("bucket", exist_ok=True)
                return self.client().pipe_file("bucket/ready", bytes(1 << 20))  # large enough to need a volume
            except Exception:
                may_still_start = time.monotonic() < deadline and self.server.poll() is None
                assert may_still_start, log_path.read_text()[-3000:]
                time.sleep(0.5)

    def stop(self):
        self.server.kill()
        self.server.wait()


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    if not Path(WEED).exists():
        pytest.skip("run tests/services.sh first")
    server = S3(tmp_path_factory.mktemp("s3"))
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def pause_at(at, path, step, optimizer):
    files.RETRY_DELAYS = (0.1, 0.2, 1.0)
    if step == at:
        common.wait_for_saves()
        print("paused", flush=True)
        while not path.exists():
            time.sleep(0.01)


@pytest.mark.s3
def test_a_run_on_s3_waits_out_one_outage_and_resumes_after_a_longer_one(s3, unbroken, tmp_path):

    recipe = RECIPES["flamingo"]
    reference = unbroken(recipe)
    # One file at a time: a young SeaweedFS drops its own connections under a burst, and this client does not retry.
    s3.client().put(f"{DEMO}/shards", "bucket/shards", recursive=True, batch_size=1)
    s3.client().pipe_file("bucket/run.yaml", b"laion_shards: s3://bucket/shards/captions/train/*.tar")
    flags = "--config s3://bucket/run.yaml --mmc4_shards s3://bucket/shards/documents/train --workers 1"

    def start(pause, outage_seconds):
        variables = {**s3.variables, "NANORECIPES_OUTAGE_SECONDS": outage_seconds}
        patch = before_update(pause_at, pause, tmp_path / str(pause))
        job = demo(recipe, "s3://bucket/run", flags, patch=patch, environment=lambda _: variables)
        job.wait_for("paused")
        s3.stop()
        (tmp_path / str(pause)).touch()
        return job

    start(3, 0).refuses("s3://bucket/")
    s3.start()
    job = start(4, 300)
    job.wait_for("trying for 300 s")
    s3.start()
    assert "after update 2" in job.succeeds().output

    s3.client().get("bucket/run", str(tmp_path / "run"), recursive=True, batch_size=1)
    assert_identical(tmp_path / "run", reference)
    assert saved_steps(tmp_path / "run") == [4, 6] and not (tmp_path / "run" / "LOCK").exists()
    flags = ["--mode", "eval", "--init", "s3://bucket/run", "--out_dir", tmp_path / "eval"]
    Job(recipe.module, *flags, environment=lambda _: s3.variables).succeeds()
    assert evaluation(tmp_path / "eval") == evaluation(reference)


class ObjectStore(AsyncFileSystem):
    protocol = "objects"


def test_a_forked_worker_does_not_finalize_its_parents_client():
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    parents = weakref.ref(files.locate("objects://bucket").fs)

    def work():
        own = files.locate("objects://bucket").fs
        gc.collect()
        assert parents() is not None and parents() is not own

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def hdfs_in(folder):
    """fsspec's own class, over a local folder in place of the Java client."""
    import pyarrow.fs

    pyarrow.fs.HadoopFileSystem = lambda **_: pyarrow.fs.SubTreeFileSystem(str(folder), pyarrow.fs.LocalFileSystem())


def test_everything_may_be_on_hdfs(recipe, unbroken, tmp_path):
    pytest.importorskip("pyarrow")
    reference = unbroken(recipe)
    cache = files.cache_dir()
    (tmp_path / "cache").symlink_to(cache)
    stored = json.loads((reference / "config.json").read_text())
    del stored["command"]
    read_by_transformers = ("lm_path", "vision_encoder_path", "model_card", "text_encoder")
    flags = []
    for flag, value in stored.items():
        if str(cache) in str(value) and flag not in read_by_transformers:
            values = value if isinstance(value, list) else [value]
            flags += [f"--{flag}", *(url.replace(str(cache), "hdfs://namenode:8020/cache") for url in values)]
    assert flags
    run = "hdfs://namenode:8020/runs/one"
    patch = functools.partial(hdfs_in, tmp_path)
    demo(recipe, run, flags, patch=patch).succeeds()
    shutil.rmtree(tmp_path / "runs/one/checkpoints/step_00000006")
    assert "after update 4" in demo(recipe, run, flags, patch=patch).succeeds().output
    assert_identical(tmp_path / "runs/one", reference)
    assert evaluation(tmp_path / "runs/one") == evaluation(reference) and (tmp_path / "runs/one/curves.png").exists()
    demo(recipe, tmp_path / "new", ["--init", run, "--steps", "1"], patch=patch).succeeds()
    assert column(tmp_path / "new")[0] != column(reference)[0]


@pytest.fixture
def store():
    """The URL of some shards, and of the same images in a folder."""
    pngs = [shapes.Scene.draw(generator(i)).png() for i in range(16)]
    shards.write_shards([{"png": png} for png in pngs], "memory://store/shards", 4)
    for number, png in enumerate(pngs):
        files.write_bytes(f"memory://store/folder/a/{number}.png", png)
    yield "memory://store"
    fsspec.filesystem("memory").rm("/store", recursive=True)


@pytest.mark.parametrize("kind", ["shards", "folder"])
def test_a_batchs_reads_overlap(store, monkeypatch, kind):
    source = Sharded(f"{store}/shards", False) if kind == "shards" else Folder(f"{store}/folder")
    read = MemoryFileSystem.cat_file
    everyone = threading.Barrier(16, timeout=30)

    def read_once_all_have_begun(*args, **kwargs):
        everyone.wait()
        return read(*args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_once_all_have_begun)
    assert len(Views(source, "flag", Order(source.counts, 0), True, 32, patches=4)(range(16)).images) == 16


@pytest.mark.parametrize("call", ["info", "ls", "cat_file", "put_file"])
def test_passing_errors_are_retried_and_never_taken_for_an_answer(store, monkeypatch, call):
    real = getattr(MemoryFileSystem, call)
    failures_left = 2

    def flaky(*args, **kwargs):
        nonlocal failures_left
        if failures_left:
            failures_left -= 1
            raise RuntimeError("the connection broke")
        return real(*args, **kwargs)

    def work():
        files.write_bytes(f"{store}/file", b"abc")
        with files.open_binary(f"{store}/file") as file:
            return files.exists(f"{store}/file"), files.names_in(store), file.read()

    monkeypatch.setattr(MemoryFileSystem, call, flaky)
    monkeypatch.setattr(files, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("NANORECIPES_OUTAGE_SECONDS", "0")
    assert work() == (True, ["file", "folder", "shards"], b"abc")
    failures_left = 99
    with pytest.raises(UserError, match="the connection broke"):
        work()
    monkeypatch.undo()


def test_a_manifest_opens_without_touching_its_shards(store, monkeypatch, tmp_path):
    convert.main(["manifest", f"{store}/shards", f"{store}/shards/manifest.jsonl"])
    listed = shards.Shards(f"{store}/shards")
    sample = listed.read(1, 2)
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path))
    files.remove(f"{store}/shards/00000.tar")
    files.write_bytes(f"{store}/shards/00002.tar", b"changed")
    source = shards.Shards(f"{store}/shards/manifest.jsonl")
    assert source.fingerprint() == listed.fingerprint() and not list(tmp_path.rglob("*.index"))
    assert source.read(1, 2) == sample and len(list(tmp_path.rglob("*.index"))) == 1
    for number, message in [(0, "00000.tar does not exist"), (2, "write the manifest again")]:
        with pytest.raises(UserError, match=message):
            source.read(number, 0)


def test_a_slow_sign_of_life_does_not_bring_back_a_released_lock(store, monkeypatch):
    upload = MemoryFileSystem.mv
    begun = threading.Event()
    ended = threading.Event()

    def slow(*args, **kwargs):
        begun.set()
        time.sleep(0.5)
        upload(*args, **kwargs)
        ended.set()

    monkeypatch.setattr(locks, "BEAT", 0.01)
    with locks.hold(store):
        monkeypatch.setattr(MemoryFileSystem, "mv", slow)
        assert begun.wait(30)
    assert ended.wait(30) and not files.exists(f"{store}/LOCK")


def test_releasing_a_lock_does_not_wait_for_the_end_of_an_outage(store, monkeypatch):
    tries = threading.Semaphore(0)

    def down(*args, **kwargs):
        tries.release()
        raise ConnectionError("no answer")

    monkeypatch.setattr(locks, "BEAT", 0.01)
    monkeypatch.setattr(files, "RETRY_DELAYS", (0.01,))
    monkeypatch.setenv("NANORECIPES_OUTAGE_SECONDS", "600")
    threads = set(threading.enumerate())
    with locks.hold(store):
        for call in ("info", "cat_file"):
            monkeypatch.setattr(MemoryFileSystem, call, down)
        assert all(tries.acquire(timeout=30) for _ in range(5))
    assert set(threading.enumerate()) <= threads
    monkeypatch.undo()
