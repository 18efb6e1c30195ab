"""Workers as Ray actors, in a placement group with one bundle a node."""

import faulthandler
import gc
import os
import signal
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from milepost.cluster.placement import Placement
from milepost.cluster.ray_settings import node_resource
from milepost.cluster.workers import Node, Worker, results
from milepost.console import warn
from milepost.devices.kinds import ACCELERATORS, CUDA, accelerator, choose_device
from milepost.errors import MilepostError, Symptom, UserError

PLACEMENT_SECONDS = 300


class _Shell:
    """The actor. It holds one plain object and passes calls on."""

    def __init__(self, log: Path, environment: dict[str, str], folder: Path) -> None:
        # Set through Ray's runtime environment, HOME hangs the worker.
        os.environ.update(environment)
        os.chdir(folder)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        faulthandler.register(signal.SIGUSR2, file=2)
        self.target: Any = None

    def create(self, kind: str, *arguments: Any) -> None:
        gc.disable()  # Imports make millions of objects that stay, and collecting would go over them again and again.
        try:
            self.target = resolve_name(kind)(*arguments)
        except Exception as error:
            self.target = error
        gc.freeze()
        gc.enable()

    def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self.target, Exception):
            raise self.target
        return getattr(self.target, method)(*arguments)

    def pid(self) -> int:
        return os.getpid()

    def assigned(self, resource: str) -> list[str]:
        """Return this actor's devices in ascending order, the only one that Ascend's runtime takes."""
        ids = ray.get_runtime_context().get_accelerator_ids()[resource]
        return sorted(ids, key=lambda name: (len(name), name))

    def address(self) -> str:
        return ray.util.get_node_ip_address()


class Actor:
    def __init__(self, handle: Any, name: str, node: int, log: Path) -> None:
        self.handle, self.name, self.node, self.log = handle, name, node, log
        self.silent = False

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(remote: Future[Any]) -> None:
            if (error := remote.exception()) is None:
                answer.set_result(remote.result())
            else:
                answer.set_exception(self._translate(error))

        self.handle.call.remote(method, *arguments).future().add_done_callback(pass_on)
        return answer

    def _translate(self, error: BaseException) -> BaseException:
        if isinstance(cause := getattr(error, "cause", None), MilepostError | OSError):
            return cause
        if isinstance(error, ray.exceptions.ActorUnavailableError):
            self.silent = True
            return MilepostError(
                f"{self.name} has stopped answering. Stacks are in {self.log.parent}. {Symptom.hang.advice}"
            )
        if isinstance(error, ray.exceptions.RayActorError):
            return MilepostError(
                f"{self.name} died: its node failed, it ran out of memory, or it was killed. See {self.log}."
            )
        return error


class RayNodes:
    def __init__(self, placement: Placement, device: str, logs: Path) -> None:
        self.logs = logs.absolute()
        self.actors: list[Actor] = []
        self.pids: dict[Actor, Any] = {}
        self.nodes: list[Node] = []
        self.kind = accelerator(device)
        count = int(ray.cluster_resources().get(self.kind.resource, 0))
        self.device = choose_device(device, count, placement.nodes * placement.devices)
        per_node = 0 if self.device == "cpu" else placement.devices
        self.group = _reserve(placement.nodes, per_node, self.kind.resource)
        # A node's host holds its devices. The other actors there see the same ones, under the same numbers.
        self.environments = [{"HOME": str(Path.home())} for _ in range(placement.nodes)]
        hosts = [self._actor(f"node{node}", node, per_node) for node in range(placement.nodes)]
        for host in hosts:
            host.handle.create.remote("milepost.cluster.host:Host")
        described = results(host.submit("describe") for host in hosts)
        for host, environment, (cores, _) in zip(hosts, self.environments, described, strict=True):
            environment |= {kind.visible: "" for kind in ACCELERATORS}
            if not per_node:  # torch then asks for huge pages, so a large new tensor costs few page faults.
                environment["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "1")
            else:
                assigned = ray.get(host.handle.assigned.remote(self.kind.resource))
                environment[self.kind.visible] = ",".join(assigned)
                host.submit("see", environment).result()
            self.nodes.append(Node(ray.get(host.handle.address.remote()), host, cores))

    def spawn(self, name: str, node: int, kind: str, *arguments: Any) -> Worker:
        actor = self._actor(name, node, gpus=0)
        self.pids[actor] = actor.handle.pid.remote().future()
        actor.handle.create.remote(kind, *arguments)
        return actor

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def close(self) -> None:
        """End the actors. Ray gives up on a frozen one sooner than the launcher does, so dump its stacks here."""
        silent = any(actor.silent for actor in self.actors)
        for index, node in enumerate(self.nodes):
            with suppress(MilepostError, TimeoutError, ray.exceptions.RayError):
                if silent:
                    pids = [
                        pid.result() for actor, pid in self.pids.items() if actor.node == index and pid.done()
                    ]
                    for note in node.host.submit("dump_stacks", pids).result(timeout=10):
                        warn(note)
                node.host.submit("close").result(timeout=10)
        for actor in self.actors:
            ray.kill(actor.handle)
        remove_placement_group(self.group)

    def _actor(self, name: str, node: int, gpus: int) -> Actor:
        log = self.logs / f"{name}.log"
        options: dict[str, Any] = {"num_cpus": 0}
        options |= {"num_gpus": gpus} if self.kind is CUDA else {"resources": {self.kind.resource: gpus}}
        strategy = PlacementGroupSchedulingStrategy(self.group, placement_group_bundle_index=node)
        shell = ray.remote(_Shell).options(scheduling_strategy=strategy, **options)
        self.actors.append(Actor(shell.remote(log, self.environments[node], Path.cwd()), name, node, log))
        return self.actors[-1]


def _reserve(nodes: int, gpus: int, resource: str) -> Any:
    """Reserve a bundle for each node. With too few machines, one stands for several nodes."""
    machines = sum(node["Alive"] for node in ray.nodes())
    bundle = {"CPU": 0.01, resource: gpus} if gpus else {"CPU": 0.01}
    bundles = [bundle] * nodes
    if node_resource(nodes - 1) in ray.cluster_resources():  # Slurm's order keeps an engine's nodes close.
        bundles = [bundle | {node_resource(rank): 0.01} for rank in range(nodes)]
    group = placement_group(bundles, strategy="STRICT_SPREAD" if machines >= nodes else "SPREAD")
    if not group.wait(PLACEMENT_SECONDS):
        remove_placement_group(group)
        raise UserError(
            f"Ray's {machines} machines had no room for {nodes} nodes of {gpus} {resource}s "
            f"in {PLACEMENT_SECONDS} s."
        )
    return group
