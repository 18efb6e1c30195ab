"""A real Slurm of our own, in a network and process namespace, with a job database and stand-in GPUs.

As at some sites, its commands find it only through SLURM_CONF.
"""

import os
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.workflow.project import wait_for

NODES, GPUS = 16, 8
INTERFACE, ADDRESS = "fabric", "198.18.0.1"
"""An interface of the namespace, so that Ray runs on an address that is not loopback, as on a cluster."""
_PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "sbatch", "unshare", "nsenter", "ip")

_CONFIGURATION = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
GresTypes=gpu
ReturnToService=0
MinJobAge=3600
KillWait=3
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.socket
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=DEFAULT CPUs=16 RealMemory=64000 Gres=gpu:{gpus}
NodeName=n[1-{nodes}] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-{last_port}]
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=INFINITE State=UP
"""
_DATABASE = """
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile={folder}/slurmdbd.pid
LogFile={folder}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_START = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Without it Slurm's address lookup fails.
ip link add {interface} type veth peer name {interface}-end
ip address add {address}/24 dev {interface}
ip link set {interface} up
ip link set {interface}-end up
mungekey --create --keyfile={folder}/munge.key
munged --force --key-file={folder}/munge.key --socket={folder}/munge.socket --pid-file={folder}/munge.pid \\
    --log-file={folder}/munge.log --seed-file={folder}/munge.seed
mariadbd --no-defaults --user=root --datadir={folder}/database --socket={folder}/database.socket \\
    --bind-address=127.0.0.1 --skip-grant-tables --innodb-flush-log-at-trx-commit=0 &
until [ -S {folder}/database.socket ]; do sleep 0.1; done
slurmdbd -D &
until sacctmgr --immediate add cluster private; do sleep 0.2; done
slurmctld -D &
for node in $(seq {nodes}); do slurmd -D -N n$node & done
while true; do sleep 1000 & wait $!; done
"""


class Slurm:
    def __init__(self, folder, first):
        self.folder = folder
        self.first = first
        """The namespace's first process. All others there descend from it, or from a command that entered."""
        self.enter = ["nsenter", f"--target={first.pid}", "--net", "--pid", "--mount"]
        self.environment = {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }

    def prefix(self, directory):
        return [*self.enter, f"--wdns={directory}"]

    def __call__(self, *command):
        environment = os.environ | self.environment
        done = subprocess.run([*self.prefix("/"), *command], env=environment, capture_output=True, text=True)
        return done.stdout.strip()

    def job(self, rule, fields="%i", states="all"):
        """Of the newest job of a rule."""
        lines = self(
            "squeue", "--noheader", f"--states={states}", "--sort=-i", f"--format=%k|{fields}"
        ).splitlines()
        return next((line.partition("|")[2] for line in lines if line.startswith(f"rule_{rule}_")), None)

    def processes(self, word):
        found = []
        for process in self.first.children(recursive=True):
            try:
                found += [process] if word in " ".join(process.cmdline()) else []
            except psutil.Error:
                continue
        return found


@contextmanager
def private_slurm():
    if os.geteuid() != 0 or not all(map(shutil.which, _PROGRAMS)):
        reason = f"needs root and {', '.join(_PROGRAMS)}"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as name:
        folder = Path(name)
        _configure(folder)
        script = _START.format(folder=folder, nodes=NODES, interface=INTERFACE, address=ADDRESS)
        namespace = [
            "unshare",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            script,
        ]
        with (folder / "start.log").open("w") as log:
            environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}
            daemons = subprocess.Popen(namespace, env=environment, stdout=log, stderr=log)
        try:
            slurm = Slurm(folder, wait_for(psutil.Process(daemons.pid).children)[0])
            wait_for(lambda: slurm("sinfo", "--noheader", "--format=%T %D") == f"idle {NODES}", 60)
            yield slurm
        finally:
            daemons.send_signal(signal.SIGKILL)
            daemons.wait()


def _configure(folder):
    folder.chmod(0o755)
    for part in ("state", "bin", "database", *(f"spool/n{node + 1}" for node in range(NODES))):
        (folder / part).mkdir(parents=True)
    for gpu in range(GPUS):
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    values = {"host": socket.gethostname().partition(".")[0], "folder": folder, "nodes": NODES, "gpus": GPUS}
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(last_port=17000 + NODES, **values))
    (folder / "slurmdbd.conf").write_text(_DATABASE.format(folder=folder))
    (folder / "slurmdbd.conf").chmod(0o600)
