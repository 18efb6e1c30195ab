"""The processes of one SGLang engine, which may span nodes."""

import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

from milepost.devices.kinds import nccl_memory
from milepost.models import read_config
from milepost.recipe import Posttraining
from milepost.rollout.processes import Processes, Program, Site
from milepost.rollout.sglang import server
from milepost.rollout.sglang.arguments import command_lines
from milepost.rollout.sglang.client import Client


class Server(Processes[Client]):
    client_kind = Client

    def _programs(self, recipe: Posttraining, folder: Path, site: Site) -> Iterator[Program]:
        for node, line in zip(self.nodes, command_lines(recipe, folder, site), strict=True):
            # Otherwise the address is found by way of a public DNS server's.
            environment = {"SGLANG_HOST_IP": node.address}
            if len(self.nodes) == 1:  # torch's store would listen on every interface. A file needs no port.
                store = self.log.with_name(f".store-{secrets.token_hex(8)}")
                environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
            if recipe.rollout.routing_replay and read_config(folder)["model_type"] == "nemotron_h":
                environment[server.NUMBER_ROUTERS] = "1"
            if site.device == "cpu":
                environment |= _cpu_environment(folder, node.cores, len(site.slots))
            if site.device == "cuda":
                interface = node.host.submit("interface_of", node.address).result()
                environment |= gpu_environment(recipe, interface, colocated=site.takes_turns)
            yield [sys.executable, "-P", "-m", server.__name__, *line], environment


def gpu_environment(recipe: Posttraining, interface: str, *, colocated: bool) -> dict[str, str]:
    """Return what an engine on GPUs needs, unless the user has set it."""
    variables = nccl_memory() | {
        # One rank a node would compile every shape for up to 20 minutes, while the others time out in DeepEP.
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
        "FLASHINFER_NO_DOWNLOAD": "1",  # It would fetch kernels from NVIDIA.
    }
    if recipe.rollout.deepep:
        variables["NVSHMEM_DISABLE_NCCL"] = "1"  # With NCCL inside it, DeepEP can hang under CUDA graphs.
        variables["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = f"={interface}"
    if colocated:
        variables["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"  # The graphs' memory is freed too.
        # The trainer's stages leave different amounts on their devices, which SGLang would take for a fault.
        variables["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    return {name: os.environ.get(name, value) for name, value in variables.items()}


def _cpu_environment(folder: Path, cores: tuple[int, ...], ranks: int) -> dict[str, str]:
    shares = [cores[rank::ranks] or (cores[rank % len(cores)],) for rank in range(ranks)]
    return {
        server.CPU_MODEL_TYPE: read_config(folder)["model_type"],
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, share)) for share in shares),
        "OMP_NUM_THREADS": str(len(shares[-1])),
        "CUDA_VISIBLE_DEVICES": "",
    }
