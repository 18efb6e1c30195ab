"""The launcher of one node. It joins the Ray cluster and, on the first node, runs and watches the command."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from milepost.cluster import ray_settings
from milepost.cluster.host import Host, dump_stacks, usable_cores
from milepost.cluster.session import ADDRESS, NODES, descendants, end, object_store_bytes
from milepost.console import duration, say, warn
from milepost.errors import Interrupted, MilepostError, Symptom, UserError
from milepost.launch import ray_daemon
from milepost.launch.activity import signs_of_life
from milepost.launch.rendezvous import Rendezvous
from milepost.network import addresses

_POLL_SECONDS = 0.25


class Launcher:
    def __init__(self, rendezvous: Rendezvous, rank: int, *, over_ssh: bool) -> None:
        self.rendezvous, self.rank, self.spec = rendezvous, rank, rendezvous.spec()
        self.site, self.host = self.spec.site, Host()
        self.name = f"Node {rank} ({socket.gethostname()})"
        self.warned_at: float | None = None
        self.dumped = False
        self.ray: int | None = None
        self.driver: int | None = None
        self.orphaned = threading.Event()
        if over_ssh:  # sshd sends no signal when the connection ends, but standard input closes.
            threading.Thread(target=self._watch_input, daemon=True).start()

    def run(self) -> None:
        os.chdir(self.spec.directory)
        os.environ.update(
            self.site.environment | ray_settings.QUIET | ray_settings.with_token(self.spec.token)
        )
        with ExitStack() as stack:
            home = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="milepost", dir="/tmp", ignore_cleanup_errors=True)
            )
            stack.enter_context(closing(self.host))
            stack.callback(lambda: end(self._processes()))
            try:
                self._take_part(Path(home))
            except MilepostError as error:
                say(f"Error: {self.name}: {error}")
                self.rendezvous.post("status", str(error.exit_status))

    def _take_part(self, home: Path) -> None:
        address = addresses.own_address(self.site.interface)
        self.rendezvous.post(f"node{self.rank}", socket.gethostname())
        head = self._start_ray(address, home)
        if self.rank == 0:
            self._wait_to_start(
                lambda: len(self._absent()) == 0, lambda: f"nodes {self._absent()} did not start"
            )
            self.rendezvous.post("status", str(self._supervise(head, address)))
        while "end" not in self.rendezvous.names() and not self.orphaned.is_set():
            self._pause()

    def _start_ray(self, address: str, home: Path) -> str:
        """Start Ray on free ports, so that two jobs can share a node, and return the head's address."""
        if self.rank == 0:
            head = f"{address}:{addresses.free_ports(address, 1)}"
            flags = ["--head", f"--port={head.rpartition(':')[2]}", "--include-dashboard=false"]
            flags.append("--no-monitor")  # The autoscaler. Our nodes are given.
        else:
            self._wait_to_start(
                lambda: "head" in self.rendezvous.names(), lambda: "the first node did not start Ray"
            )
            head = self.rendezvous.read("head") or ""
            if head.startswith("127.") and self.rendezvous.read("node0") != socket.gethostname():
                raise UserError(
                    f"the first node has only the address {head}. Set interface in the site file."
                )
            flags = [f"--address={head}"]
        flags += [f"--num-cpus={len(usable_cores())}", f"--object-store-memory={object_store_bytes()}"]
        flags += [f"--temp-dir={home}", "--min-worker-port=0", "--max-worker-port=0"]
        flags += ["--dashboard-agent-listen-port=0", "--disable-usage-stats", "--include-log-monitor=false"]
        flags.append(f"--resources={json.dumps({ray_settings.node_resource(self.rank): 1})}")
        if self.spec.gpus == 0:
            flags.append("--num-gpus=0")
        self.log = (self.spec.watch or self.rendezvous.path) / "logs" / f"ray{self.rank}.log"
        command = [sys.executable, "-P", "-m", ray_daemon.__name__, address, *flags]
        # Slurm's warning of the time limit reaches every process of the step, and would kill Ray.
        with self._children_ignoring_the_warning():
            self.ray = self.host.start(command, ray_settings.private_home(home), address, self.log)
        if self.rank == 0:
            self._wait_to_start(lambda: self._answers(head), lambda: f"Ray did not start. See {self.log}")
            self.rendezvous.post("head", head)
        return head

    def _supervise(self, head: str, address: str) -> int:
        environment = {
            "RAY_ADDRESS": head,
            ADDRESS: address,
            NODES: f"{self.spec.nodes},{self.site.start_minutes}",
        }
        with self._children_ignoring_the_warning():
            command = [sys.executable, "-P", "-m", "milepost", *self.spec.command]
            driver = subprocess.Popen(command, env=os.environ | environment, stdin=subprocess.DEVNULL)
        self.driver = driver.pid
        signs, changed, told = None, time.monotonic(), False
        while driver.poll() is None:
            self._pause()
            now = time.monotonic()
            if self.orphaned.is_set() or "end" in self.rendezvous.names():
                return 1
            if self.warned_at is not None:
                if not told:
                    told = True
                    say("The job is near its time limit, and will save and stop.")
                driver.send_signal(signal.SIGUSR1)  # Again and again: while it starts, it ignores this.
                if now - self.warned_at > 0.9 * 60 * self.site.save_minutes - 15:
                    warn(
                        "The time limit is near, and the job has not stopped. It goes on from its last save."
                    )
                    return Interrupted.exit_status
            if self.spec.watch and now - changed > min(10, 6 * self.site.stall_minutes):
                if signs != (signs := signs_of_life(self.spec.watch)):
                    changed = now
                elif now - changed > 60 * self.site.stall_minutes:
                    warn(
                        f"No progress for {duration(now - changed)}. Stacks go to {self.spec.watch / 'logs'}. "
                        f"{Symptom.hang.advice}"
                    )
                    self.rendezvous.post("dump")
                    for _ in range(20):
                        self._pause()
                    return 1
        return driver.returncode

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self.ray is not None and not self.host.running(self.ray):
            raise MilepostError(f"Ray has stopped. See {self.log}.")
        if not self.dumped and "dump" in self.rendezvous.names():
            self.dumped = True
            self._dump_stacks()

    def _dump_stacks(self) -> None:
        pids = []
        for process in self._processes():
            with suppress(psutil.Error):
                if process.pid == self.driver or process.name().startswith("ray::_Shell"):
                    pids.append(process.pid)
        for note in dump_stacks(pids):
            warn(note)

    def _wait_to_start(self, done: Callable[[], bool], complaint: Callable[[], str]) -> None:
        deadline = time.monotonic() + 60 * self.site.start_minutes
        while not done():
            if time.monotonic() > deadline or "end" in self.rendezvous.names():
                raise MilepostError(f"{complaint()} (start_minutes is {self.site.start_minutes:g}).")
            self._pause()

    def _absent(self) -> list[int]:
        names = self.rendezvous.names()
        return [rank for rank in range(self.spec.nodes) if f"node{rank}" not in names]

    def _processes(self) -> set[psutil.Process]:
        return descendants(set(psutil.Process().children()))

    def _children_ignoring_the_warning(self) -> ExitStack:
        """Have the children that start inside it ignore USR1. Afterwards this process notes that signal."""
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        stack = ExitStack()
        stack.callback(signal.signal, signal.SIGUSR1, self._note_warning)
        return stack

    def _watch_input(self) -> None:
        os.read(0, 1)
        self.orphaned.set()

    def _note_warning(self, *_: object) -> None:
        self.warned_at = self.warned_at or time.monotonic()

    @staticmethod
    def _answers(head: str) -> bool:
        host, _, port = head.rpartition(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0
