"""The processes of one engine that is a server, which may span nodes."""

import re
import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from milepost.cluster.placement import Slot, by_node
from milepost.cluster.workers import Nodes, results
from milepost.errors import MilepostError, UserError
from milepost.recipe import Posttraining
from milepost.rollout.http import Endpoint

PORTS = 16
"""How many consecutive ports an engine's first node needs: HTTP, torch, and those that the engine derives.
With DP attention, SGLang uses the last."""
KEY = "MILEPOST_ENGINE_KEY"
"""The API key comes by the environment, because anyone on the node can read a command line."""

_EXCEPTION = r"[\w.]*(?:Error|Exception)\b"

type Program = tuple[list[str], dict[str, str]]
"""A command and its environment."""


@dataclass(frozen=True)
class Site:
    """Where one engine runs."""

    slots: list[Slot]
    addresses: list[str]
    """Of each of its nodes."""
    ports: list[int]
    """The first of `PORTS` free ports on each of its nodes."""
    device: str
    takes_turns: bool


class Processes[C: Endpoint](ABC):
    """One life of an engine. A restart makes a new one."""

    client_kind: type[C]

    def __init__(
        self,
        nodes: Nodes,
        slots: list[Slot],
        recipe: Posttraining,
        folder: Path,
        log: Path,
        takes_turns: bool,
    ) -> None:
        self.slots, self.log = slots, log.absolute()
        self.nodes = [nodes.nodes[part[0].node] for part in by_node(slots)]
        self.deadline = time.monotonic() + 60 * recipe.cluster.timeout_minutes
        self.ready = False
        addresses = [node.address for node in self.nodes]
        ports = results(node.host.submit("free_ports", node.address, PORTS) for node in self.nodes)
        self.client = self.client_kind(f"http://{addresses[0]}:{ports[0]}", secrets.token_hex(32))
        site = Site(slots, addresses, ports, nodes.device, takes_turns)
        programs = list(self._programs(recipe, folder.absolute(), site))
        private = {KEY: self.client.key, "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
        self.log_start = self.log.stat().st_size if self.log.exists() else 0
        place = (self.log, nodes.device, self._python(recipe, site))
        self.pids = [
            node.host.submit("start", command, environment | private, node.address, *place).result()
            for node, (command, environment) in zip(self.nodes, programs, strict=True)
        ]

    def _python(self, recipe: Posttraining, site: Site) -> str:
        """Return the Python of the environment that the engine runs in."""
        return sys.executable

    @abstractmethod
    def _programs(self, recipe: Posttraining, folder: Path, site: Site) -> Iterator[Program]:
        """Yield the program of each node."""

    def running(self) -> bool:
        return all(
            results(n.host.submit("running", pid) for n, pid in zip(self.nodes, self.pids, strict=True))
        )

    def wait_until_ready(self) -> None:
        """Wait for the server. It is asked before the deadline counts, as it may have long been ready."""
        while not (self.ready or self.client.answers()):
            if not self.running():
                raise self._failure()
            if time.monotonic() > self.deadline:
                raise MilepostError(
                    f"{self.client.name} did not start within cluster.timeout_minutes. See {self.log}."
                )
            time.sleep(0.2)
        self.ready = True

    def _failure(self) -> MilepostError:
        with self.log.open(errors="replace") as file:
            file.seek(self.log_start)
            return explain_exit(self.client.name, file.read(), self.log)

    def stop(self) -> None:
        results(node.host.submit("stop", pid) for node, pid in zip(self.nodes, self.pids, strict=True))


def explain_exit(name: str, output: str, log: Path) -> MilepostError:
    """Say why an engine stopped while starting. A worker's error comes first, and the last lines only point to it."""
    lines = output.strip().splitlines()
    if refusal := next((line for line in lines[-8:] if line.startswith(f"{name.lower()}: error:")), None):
        return UserError(f"{refusal}\nCheck rollout.options.")
    # vLLM marks each line of a worker's traceback, and SGLang only announces one. Other tracebacks may be harmless.
    cause = re.search(rf"(?m)(?:ERROR .*\] |hit an exception: (?:.*\n)+?)({_EXCEPTION}.*)", output)
    first = f" Its first error was {cause[1].rstrip('.')}." if cause else ""
    return MilepostError("\n".join([f"{name} stopped while starting.{first} The end of {log}:", *lines[-8:]]))
