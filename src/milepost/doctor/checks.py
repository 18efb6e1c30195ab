"""Checks each node's packages, kernels, limits, network and view of the shared disk."""

import math
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.cluster.placement import Placement, Slot
from milepost.cluster.session import SMALL_SHARED_MEMORY, open_nodes
from milepost.cluster.workers import Worker, results
from milepost.doctor.limits import Limits
from milepost.launch.site import Site
from milepost.network.addresses import BLOCKS
from milepost.store import locked

type Finding = tuple[str, str]
"""One of ok, note and FAIL, and a sentence. Further lines are details for the file."""

GB = 10**9
TRIALS = {
    "transformer_engine": "run a layer of Transformer Engine's, forward and backward",
    "triton_kernel": "compile and run a kernel with Triton",
    "nvcc_kernel": "compile and run a kernel with nvcc",
    "sglang": "load SGLang's kernels and its memory saver",
    "deepep": "load DeepEP and DeepGEMM",
}
_FEW_FILES = 4096


@dataclass(frozen=True)
class Needs:
    """What the nodes must be able to do. By default that is all that any shipped recipe needs."""

    site: Site = Site()  # noqa: RUF009
    gpus: int = 0
    """On each node. With 0, one is needed if the driver lists any."""
    trials: tuple[str, ...] = tuple(TRIALS)
    ibgda: bool = True
    host_bytes: int = 0
    vllm: str | None = None
    """The Python of vLLM's environment."""


def examine(nodes: int, devices: int, folder: Path, needs: Needs | None = None) -> Iterator[Finding]:
    needs, slots = (
        needs or Needs(),
        [Slot(node, device) for node in range(nodes) for device in range(devices)],
    )
    with (
        tempfile.TemporaryDirectory(prefix=".doctor-", dir=folder) as name,
        open_nodes(Placement(nodes, devices, slots, []), "auto", Path(name) / "logs") as cluster,
    ):
        probes = {
            slot: cluster.spawn(
                f"probe{rank}",
                slot.node,
                "milepost.doctor.probe:Probe",
                cluster.device,
                slot.device,
                cluster.nodes[slot.node].address,
            )
            for rank, slot in enumerate(slots)
        }
        firsts, on_gpus = (
            [probe for slot, probe in probes.items() if slot.device == 0],
            cluster.device == "cuda",
        )
        for index, hardware in enumerate(results(node.host.submit("hardware") for node in cluster.nodes)):
            yield from check_hardware(index, hardware, 0 if cluster.device == "cpu" else devices, needs)
        for index, limits in enumerate(results(probe.submit("limits") for probe in firsts)):
            yield from check_limits(index, limits, needs, on_gpus=on_gpus)
        yield from _packages(firsts)
        faults = set(filter(None, results(probe.submit("sandbox") for probe in firsts)))
        yield from (
            ("note", f"The reward code and the tool python will not work. {fault}") for fault in faults
        )
        yield from [] if faults else [("ok", "Every node can run a model's code in the sandbox.")]
        yield _arithmetic(probes)
        yield from (
            try_kernels(firsts, needs) if on_gpus else [("note", "There is no GPU, so no kernel was tried.")]
        )
        yield _disk(firsts, Path(name).absolute())
        yield _network(list(probes.values()), nodes)


def check_hardware(node: int, hardware: dict[str, Any], devices: int, needs: Needs) -> Iterator[Finding]:
    gpus = f"{len(hardware['gpus'])} × {hardware['gpus'][0]}" if hardware["gpus"] else "no GPU"
    yield (
        "ok",
        f"Node {node} is {hardware['name']}: {hardware['cores']} cores, {hardware['memory_gib']} GiB, {gpus}.",
    )
    if devices < (wanted := needs.gpus or int(bool(hardware["gpus"]))):
        yield (
            "FAIL",
            f"torch can use {devices} GPUs on node {node}, and {wanted} are needed. Run this in an allocation "
            "of such nodes. CUDA 13 needs version 580 of the driver or a later one.",
        )


def check_limits(node: int, limits: Limits, needs: Needs, *, on_gpus: bool) -> Iterator[Finding]:
    faults, memory = [], f"{limits.memory / GB:.0f} GB of memory"
    if limits.memory < needs.host_bytes:
        faults.append(
            f"has {memory} for this job, and the recipe needs {needs.host_bytes / GB:.0f} at a save"
        )
    elif on_gpus and limits.memory < 0.95 * GB * (needs.site.host_memory_gb or 0):
        faults.append(
            f"has {memory} for this job, and the site's host_memory_gb is {needs.site.host_memory_gb:g}"
        )
    if on_gpus and limits.shared_memory < SMALL_SHARED_MEMORY:
        faults.append(
            f"has only {limits.shared_memory / GB:.1f} GB free in /dev/shm, which NCCL and Ray both use"
        )
    if limits.first_ephemeral_port < BLOCKS.stop:
        faults.append(
            f"hands out ports from {limits.first_ephemeral_port}, so an engine may lose its own while it loads. "
            f"Ask for a net.ipv4.ip_local_port_range that starts at {BLOCKS.stop} or above"
        )
    if on_gpus and needs.ibgda and limits.without_ibgda:
        faults.append(
            f"cannot run DeepEP between nodes: {limits.without_ibgda}. Only rollout.deepep needs that"
        )
    yield from (("FAIL", f"Node {node} {fault}.") for fault in faults)
    if limits.open_files < _FEW_FILES:
        yield (
            "note",
            f"Node {node} allows {limits.open_files} open files, which limits the requests in flight.",
        )
    if not faults:
        yield (
            "ok",
            f"Node {node} has {memory}, {limits.shared_memory / GB:.0f} GB in /dev/shm, and its ports free.",
        )


def try_kernels(probes: list[Worker], needs: Needs) -> Iterator[Finding]:
    trials = {TRIALS[name]: [name] for name in needs.trials}
    if needs.vllm:
        trials["run one of vLLM's kernels"] = ["vllm", needs.vllm]
    for what, arguments in trials.items():
        outputs = results(probe.submit("attempt", *arguments) for probe in probes)
        if not (failed := [node for node, output in enumerate(outputs) if output is not None]):
            yield "ok", f"Every node can {what}."
            continue
        output = outputs[failed[0]]
        yield (
            "FAIL",
            f"Node {', '.join(map(str, failed))} cannot {what}: {output.splitlines()[-1]}\n{output}",
        )


def _packages(probes: list[Worker]) -> Iterator[Finding]:
    first, *others = found = results(probe.submit("packages") for probe in probes)
    if missing := [name for name, version in first.items() if version is None]:
        yield "FAIL", f"Node 0 lacks {', '.join(missing)}. Install envs/milepost.lock."
    for index, other in enumerate(others, 1):
        if differing := [
            f"{name} {other[name]}, not {first[name]}" for name in first if other[name] != first[name]
        ]:
            yield "FAIL", f"Node {index} has {'; '.join(differing)}."
    if not missing and all(other == first for other in found):
        yield "ok", f"Every node has {', '.join(f'{name} {version}' for name, version in first.items())}."


def _arithmetic(probes: dict[Slot, Worker]) -> Finding:
    right = results(probe.submit("computes") for probe in probes.values())
    wrong = [
        f"{slot.device} of node {slot.node}" for slot, good in zip(probes, right, strict=True) if not good
    ]
    return (
        ("FAIL", f"Device {', '.join(wrong)} computes wrongly.")
        if wrong
        else ("ok", "Every device computes rightly.")
    )


def _disk(probes: list[Worker], folder: Path) -> Finding:
    text = uuid.uuid4().hex
    (folder / "driver").write_text(text)
    with locked(folder):
        results(probe.submit("echo", folder, str(index)) for index, probe in enumerate(probes))
    seen = {path.name for path in folder.iterdir() if path.is_file() and path.read_text() == text}
    if blind := [str(index) for index in range(len(probes)) if str(index) not in seen]:
        return (
            "FAIL",
            f"Node {', '.join(blind)} cannot read, write and lock the same {folder.parent} as node 0.",
        )
    return "ok", f"Every node reads and writes {folder.parent}."


def _network(probes: list[Worker], nodes: int) -> Finding:
    if len(probes) == 1:
        return "note", "There is one device, so no all-reduce was timed."
    store = probes[0].submit("open_store").result()
    speeds = results(
        probe.submit("all_reduce", store, rank, len(probes)) for rank, probe in enumerate(probes)
    )
    if any(map(math.isnan, speeds)):
        return "FAIL", "An all-reduce gave a wrong sum."
    where = f"on {nodes} nodes" if nodes > 1 else "on one node, so the network between nodes was not tried"
    return (
        "ok",
        f"All-reduce over {len(probes)} devices {where}: {min(speeds) / GB:.2f} GB/s of bus bandwidth.",
    )
