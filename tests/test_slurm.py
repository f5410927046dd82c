"""Submitting to Slurm. The test against a real one needs root and Debian's slurm-wlm, and runs only on request."""

import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from reliamatch import ReliaMatchError, read_records
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.slurm import submit
from reliamatch.experiments.targets import runs

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=2
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=only Nodes={host} State=UP
"""


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    host = socket.gethostname().split(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens on this host's name, which is not a loopback address")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as daemons:
        Path(folder, "slurm.conf").write_text(
            CONFIGURATION.format(host=host, folder=folder, ports=(free_port(), free_port()))
        )
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")

        def start(*command):
            daemons.callback(daemons.enter_context(subprocess.Popen(command)).terminate)

        Path(folder, "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        until(Path(folder, "munge.socket").exists, 10)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", 30)
        yield
        output("scancel", "--partition=only")
        until(lambda: not output("squeue", "--noheader"), 60)


@pytest.mark.skipif(not os.environ.get("RELIAMATCH_TEST_SLURM"), reason="set RELIAMATCH_TEST_SLURM=1 to start a Slurm")
def test_an_interrupted_job_of_her_method_on_her_images_is_requeued_and_finishes(slurm, tmp_path):
    (tmp_path / "mine.py").write_text('import reliamatch\n\nclass Mine(reliamatch.Method):\n    id = "mine"\n')
    digits = load_digits()
    np.savez(tmp_path / "hers.npz", images=(15 * digits.images).astype("uint8"), labels=digits.target)
    words = ["queue", "table1", "--budget", "demo", "--seeds", "1", "--settings", "images=200000", "--out", tmp_path]
    words += ["--methods", f"{tmp_path / 'mine.py'}:Mine", "--datasets", tmp_path / "hers.npz"]
    command = [sys.executable, "-m", "reliamatch", *words, "--slurm", "only", "--slurm-gpus", "0"]
    assert "Submitted 2 jobs" in subprocess.check_output([*command, "--sbatch", "comment=a b"], text=True)

    until(lambda: list(tmp_path.glob("demo/checkpoints/*.first-round.safetensors")))
    job = output("squeue", "--noheader", "--states=RUNNING", "--format=%i").split()[0]
    subprocess.run(["scancel", "--signal=USR2", job], check=True)  # what Slurm sends before a time-out
    until(lambda: not output("squeue", "--noheader"))

    assert "Restarts=1" in output("scontrol", "show", "job", job)
    trained = sorted((found.settings.method, found.settings.dataset) for found in read_records(tmp_path))
    assert trained == [("mine", "hers"), ("supervised", "hers")]
    assert "Submitted 0 jobs" in subprocess.check_output(command, text=True)


def test_without_slurm_nothing_starts_on_this_machine(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    asked = Parameters(budget="demo", out=tmp_path)
    with pytest.raises(ReliaMatchError, match="Slurm did not take the jobs"):
        submit(Queue(runs(["table1"], asked), asked), "any", 60, 1, {})
    assert not read_records(tmp_path)
