"""Files behind http:// and hf://, from a server on loopback; and wandb's offline logs of a remote run."""

import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from data.errors import UserError
from data.formats import files
from data.run import metrics

CONTENT = bytes(range(256)) * 100


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        site = self.server
        if site.failures:
            return site.failures.pop(0), b""
        if self.path.startswith("/api/"):  # the hub's
            listing = [{"type": "file", "path": "file", "size": len(site.content), "oid": "0"}]
            about = listing if re.search("/tree/|/paths-info/", self.path) else {"id": "owner/set"}
            return 200, json.dumps(about).encode()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not site.has_ranges:
            return 200, site.content
        part = site.content[int(wanted[1]) : int(wanted[2]) + 1]
        site.sent += len(part)
        return (206 if part else 416), part

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = self.answer()
        if status is None:  # the connection is lost
            return
        self.send_response(status)
        if self.server.tells_size:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    content = CONTENT
    has_ranges = True
    tells_size = True
    failures = ()  # the statuses of the next answers
    sent = 0


def only_loopback(host, *args, look_up=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a request was about to go to {host}")
    return look_up(host, *args, **options)


@pytest.fixture
def site(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(files, "RETRY_DELAYS", (0.01, 0.01))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with Site(("127.0.0.1", 0), Handler) as server:
        server.root = f"http://127.0.0.1:{server.server_port}"
        server.url = f"{server.root}/file"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_range_is_the_one_asked_for_or_refused(site):
    assert files.read_bytes(site.url, 300, 310) == CONTENT[300:310]
    site.has_ranges = False
    assert files.read_bytes(site.url, 0, 8) == CONTENT[:8] and files.open_binary(site.url).read() == CONTENT
    with pytest.raises(UserError, match="ignores range requests"):
        files.read_bytes(site.url, 300, 310)


def test_an_empty_file_and_one_of_unknown_size(site):
    site.content = b""
    assert files.read_bytes(site.url, 0, 8) == b""
    site.content = CONTENT
    site.tells_size = False
    assert files.open_binary(site.url).read() == CONTENT


@pytest.mark.parametrize("status", [404, 410])
def test_what_is_missing(site, status):
    site.failures = [status] * 3
    assert not files.exists(site.url)
    with pytest.raises(UserError, match="does not exist"):
        files.read_bytes(site.url)


@pytest.mark.parametrize("status", [429, 500, 503, None])
def test_an_outage_is_waited_out_and_never_taken_for_a_missing_file(site, monkeypatch, status):
    monkeypatch.setenv("NANORECIPES_OUTAGE_SECONDS", "60")
    assert files.exists(site.url)
    site.failures = [status] * 20
    assert files.info(site.url)["size"] == len(CONTENT) and not site.failures
    site.failures = [status] * 10
    assert files.read_bytes(site.url, 5, 9) == CONTENT[5:9]
    monkeypatch.setenv("NANORECIPES_OUTAGE_SECONDS", "0")
    site.failures = [status] * 99
    with pytest.raises(UserError, match=f"cannot read .*{status or 'disconnected'}"):
        files.exists(site.url)


@pytest.mark.parametrize(("call", "requests"), [(files.exists, 2), (files.read_bytes, 1)])
def test_a_refusal_is_reported_at_once(site, call, requests):
    site.failures = [403] * 10
    with pytest.raises(UserError, match="the server answers 403 Forbidden"):
        call(site.url)
    assert len(site.failures) == 10 - requests


def test_a_range_of_a_file_on_the_hub_costs_its_own_bytes(site, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": site.root, "token": False})
    assert files.read_bytes("hf://datasets/owner/set/file", 300, 310) == CONTENT[300:310]
    assert site.sent == 10


@pytest.mark.parametrize("is_writable", [True, False])
def test_wandbs_offline_logs_outlive_a_remote_run(tmp_path, monkeypatch, is_writable):
    pytest.importorskip("wandb")
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "RETRY_DELAYS", ())
    names = dict(wandb_project="", wandb_entity="", run_name="")
    said = []
    records = metrics.Records(
        dict(names, out_dir=f"local://{tmp_path}/run", wandb=True, tensorboard=False), 0, said.append
    )
    records.add({"step": 1, "a_score": 0.5}, {})
    if not is_writable:
        (tmp_path / "run" / "wandb").touch()
    records.close()
    place = tmp_path / ("run" if is_writable else "cache") / "wandb"
    (log,) = place.glob("offline-run-*/*.wandb")
    assert b"a_score" in log.read_bytes() and len(said) == 1 and str(place) in said[0]
