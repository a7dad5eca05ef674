"""launch/slurm.sbatch under a real Slurm: two nodes on this machine, in a network namespace that has only loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from harness import RECIPES, ROOT, assert_identical, demo, rows

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs root, and tests/services.sh"),
]

CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16818 CPUs=8
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16819 CPUs=8
PartitionName=p Nodes=n1,n2 Default=YES State=UP
"""


def until(condition, explain, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


class Cluster:
    def __init__(self, folder):
        self.folder, self.name, self.daemons = folder, f"nanorecipes-{os.getpid()}", []
        self.environment = {**os.environ, "SLURM_CONF": f"{folder}/slurm.conf", "VENV": sys.prefix}

    def start(self):
        folder = self.folder
        if subprocess.run(["ip", "netns", "add", self.name], check=False).returncode:
            pytest.skip("cannot make a network namespace")
        self("ip link set lo up")
        self("ip addr add 127.0.0.2/8 dev lo")
        for name in ("state", "n1", "n2"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self(f"mungekey -c -k {folder}/munge.key")
        files = " ".join(f"--{kind}-file {folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        self.spawn(f"munged --foreground --force --socket {folder}/munge.sock {files}")
        until((folder / "munge.sock").exists, lambda: "munged did not start")
        for command in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
            self.spawn(command)
        until(lambda: self("sinfo -hN -o %t", check=False).split() == ["idle"] * 2, (folder / "ctld.log").read_text)

    def spawn(self, command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.daemons.append(
            subprocess.Popen(["ip", "netns", "exec", self.name, *command.split()], env=self.environment, **quiet)
        )

    def __call__(self, command, check=True):
        command = ["ip", "netns", "exec", self.name, *command.split()]
        return subprocess.run(
            command, cwd=ROOT, env=self.environment, capture_output=True, text=True, check=check
        ).stdout

    def stop(self):
        inside = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True, check=False).stdout
        for pid in inside.split():  # the daemons, and whatever they started
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        for daemon in self.daemons:
            daemon.wait()
        subprocess.run(["ip", "netns", "del", self.name], check=False)


class Submitted:
    def __init__(self, cluster, log, flags, script="slurm.sbatch", options="--nodes 2 --ntasks-per-node 1"):
        self.cluster, self.log = cluster, log
        self.id = cluster(
            f"sbatch --parsable {options} --cpus-per-task 1 --output {log} launch/{script} {flags}"
        ).strip()

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def explain(self):
        return f"{self.output}\n{(self.cluster.folder / 'ctld.log').read_text()[-2000:]}"

    def field(self, name):
        return re.findall(rf"\b{name}=(\S+)", self.cluster(f"scontrol show job {self.id}"))

    def reaches(self, state):
        until(lambda: set(self.field("JobState")) <= {state, "FAILED"}, self.explain)
        assert set(self.field("JobState")) == {state}, self.explain()

    def trains(self, start):
        until(lambda: re.search(r"step \d+/", "".join(self.output.split("\ntraining ")[start:][:1])), self.explain)

    def skip_the_wait(self):
        self.reaches("PENDING")
        # Not at once: a node refuses a job that starts in the same second in which its last credential was revoked.
        self.cluster(f"scontrol update JobId={self.id} StartTime=now+2seconds")


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # short, for the socket's sake
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


def test_a_job_survives_a_warning_and_a_pre_emption_and_other_jobs_end_as_they_should(cluster, tmp_path):
    recipe, run, steps = RECIPES["mae"], tmp_path / "run", 200
    own = f"--steps {steps} --save_every 0 --eval_every 0 --parallel fsdp"
    flags = f"mae --preset demo --device cpu --log_every 1 {recipe.flags} {own} --out_dir {run}"
    (tmp_path / "log").write_text("\n")
    job = Submitted(cluster, tmp_path / "log", flags)
    job.trains(1)
    cluster(f"scancel --batch --signal USR1 {job.id}")  # the time limit's warning
    job.skip_the_wait()
    assert job.output.count("stopped after update") == job.output.count("requeuing job") == 1
    job.trains(2)
    cluster(f"scontrol requeue {job.id}")  # what a pre-emption does
    job.skip_the_wait()
    job.reaches("COMPLETED")
    stops, starts = (
        re.findall(rf"{words} after update (\d+)", job.output) for words in ("stopped", r"resuming from \S+")
    )
    assert len(stops) == 2 and stops == starts and job.field("Restarts") == ["2"], job.output
    demo(recipe, tmp_path / "unbroken", own, ranks=2).succeeds()
    assert_identical(run, tmp_path / "unbroken")
    assert (run / "DONE").exists() and len(rows(run)) == steps

    again = Submitted(cluster, tmp_path / "a", flags)
    until(lambda: "after update" in again.output, again.explain)
    cluster(f"scancel --batch --signal USR1 {again.id}", check=False)  # a warning does not requeue a run that is DONE
    again.reaches("COMPLETED")
    assert again.field("Restarts") == ["0"]

    cluster.environment.update(VALUES="0.1 0.2")
    sweep_flags = f"{flags} --steps 2 --out_dir {tmp_path / 'sweep'}"
    sweep = Submitted(cluster, tmp_path / "c", sweep_flags, "sweep.sbatch", "--array 0-1")
    sweep.reaches("COMPLETED")
    assert [rows(tmp_path / "sweep" / f"lr-{lr}")[1]["lr"] for lr in (0.1, 0.2)] == [0.1, 0.2]


def second_rank_first(statement, cluster, folder, monkeypatch):
    """In jobs submitted from now on, rank 1 runs this statement as soon as Python starts."""
    (folder / "sitecustomize.py").write_text(f"import os, time\nif os.getenv('SLURM_PROCID') == '1':\n    {statement}")
    monkeypatch.setitem(cluster.environment, "PYTHONPATH", str(folder))


def test_an_error_keeps_its_status_when_one_rank_is_slower_to_find_it(cluster, tmp_path, monkeypatch):
    second_rank_first("time.sleep(10)", cluster, tmp_path, monkeypatch)
    job = Submitted(cluster, tmp_path / "log", "mae --stepz")
    job.reaches("FAILED")
    assert job.field("ExitCode") == ["1:0"] and job.field("Restarts") == ["0"], job.output
    assert job.output.count("did you mean --steps?") == 2


def test_ranks_that_wait_for_a_dead_one_are_ended(cluster, tmp_path, monkeypatch):
    second_rank_first("os._exit(3)", cluster, tmp_path, monkeypatch)
    monkeypatch.setitem(cluster.environment, "EXIT_WAIT", "2")
    job = Submitted(cluster, tmp_path / "log", f"mae --preset demo --device cpu --out_dir {tmp_path / 'run'}")
    job.reaches("FAILED")
    assert "task 1: Exited with exit code 3" in job.output and job.field("Restarts") == ["0"], job.output


def test_the_task_that_has_its_arrays_id_requeues_itself_alone(cluster, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").write_text(
        f"""#!/bin/sh
        touch {tmp_path}/started-$SLURM_ARRAY_TASK_ID
        until [ -e "$NANORECIPES_STOP_FILE" ]; do sleep 0.1; done
        touch "$NANORECIPES_UNFINISHED_FILE"
        """
    )
    (tmp_path / "bin" / "python").chmod(0o755)
    monkeypatch.setitem(cluster.environment, "VENV", str(tmp_path))
    array = Submitted(cluster, tmp_path / "log", "mae", "sweep.sbatch", "--array 0-1")
    until(lambda: len(list(tmp_path.glob("started-*"))) == 2, array.explain)
    assert dict(zip(array.field("ArrayTaskId"), array.field("JobId")))["1"] == array.id
    cluster(f"scancel --batch --signal USR1 {array.id}_1")
    until(lambda: "PENDING" in array.field("JobState"), array.explain)
    assert dict(zip(array.field("ArrayTaskId"), array.field("Restarts"))) == {"0": "0", "1": "1"}
    cluster(f"scancel {array.id}")
