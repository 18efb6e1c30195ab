"""The SGLang engines of a run."""

import uuid
from pathlib import Path

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.models import read_config
from milepost.recipe import Posttraining
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.processes import Processes
from milepost.rollout.served import RESTARTS as RESTARTS
from milepost.rollout.served import ServedFleet
from milepost.rollout.sglang.client import Client
from milepost.rollout.sglang.engine import Server
from milepost.rollout.sglang.transfer import Broadcast, HandOver
from milepost.rollout.stages import stage_addresses

CONCURRENT_REQUESTS = 512
"""For each engine."""
NEVER_SENT = ("visual.", ".axis_map")
"""No update would restore these: a vision tower, and the table by which Qwen3.5's rotation reads positions."""


class SGLangFleet(ServedFleet[Client]):
    server_kind = Server

    def __init__(
        self, nodes: Nodes, placement: Placement, recipe: Posttraining, folder: Path, logs: Path
    ) -> None:
        self.top_k_experts = read_config(folder).get("num_experts_per_tok", 0)
        self.groups: dict[tuple[Client, ...], str] = {}
        super().__init__(nodes, placement, recipe, folder, logs)

    def _concurrent_requests(self) -> int:
        return CONCURRENT_REQUESTS

    async def _generate(
        self, client: Client, request: Request, sampling: Sampling, rank: int | None
    ) -> Completion:
        return await client.complete(
            request, sampling, self.top_k_experts, self.version, rank, self.recipe.rollout.streams
        )

    def _release(self, client: Client) -> None:
        client.post("/flush_cache?timeout=60")
        client.post("/release_memory_occupation")

    def _resume_weights(self, client: Client) -> None:
        client.post("/resume_memory_occupation", tags=["weights"])

    def _resume_cache(self, client: Client) -> None:
        client.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])

    def _begin_update(self, server: Processes[Client]) -> None:
        if (
            self.recipe.rollout.streams
        ):  # Paused in place, a response would go on from the old weights' cache.
            server.client.post("/pause_generation", mode="retract")
        server.client.post("/begin_weight_update")

    def _sender(self, servers: list[Processes[Client]]) -> Broadcast | HandOver:
        if self.placement.colocated:
            return HandOver(self._trainer_ranks(servers), self.bucketer)
        clients = [server.client for server in servers]
        group = self.groups.setdefault(tuple(clients), uuid.uuid4().hex)
        addresses = stage_addresses(self.nodes, self.placement, stages := self.recipe.parallel.pp)
        ranks = len(servers[0].slots)
        return Broadcast(
            clients, ranks, group, addresses, self.timeout, bucketer=self.bucketer, stages=stages
        )

    def _end_update(self, server: Processes[Client]) -> None:
        server.client.post("/end_weight_update")
        # With a timeout it would wait for the paused requests to end.
        server.client.post("/flush_cache" if self.recipe.rollout.streams else "/flush_cache?timeout=60")
        server.client.post("/update_weight_version", new_version=self.version, abort_all_requests=False)
        if self.recipe.rollout.streams:
            server.client.post("/continue_generation")

    def _checksums(self, client: Client) -> set[tuple[str, str]]:
        ranks = client.post("/weights_checker", action="checksum", skip_tensor_list=NEVER_SENT)["ranks"]
        return {
            (name, f"{rank}:{value}")
            for rank, part in enumerate(ranks)
            for name, value in part["checksums"].items()
        }

    def _randomize_weights(self, client: Client) -> None:
        client.post("/weights_checker", action="reset_tensors", skip_tensor_list=NEVER_SENT)
