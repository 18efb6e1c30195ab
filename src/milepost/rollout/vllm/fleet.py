"""The vLLM engines of a run."""

from pathlib import Path

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.errors import MilepostError, UserError
from milepost.recipe import Posttraining
from milepost.rollout.buckets import Bucketer
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.fleet import WeightSource
from milepost.rollout.processes import Processes
from milepost.rollout.served import ServedFleet
from milepost.rollout.vllm.arguments import raw_logprobs
from milepost.rollout.vllm.client import Client
from milepost.rollout.vllm.engine import Server
from milepost.rollout.vllm.transfer import HandOver, Relayed, Relays

CONCURRENT_REQUESTS = 512
"""For each data-parallel rank."""


class VllmFleet(ServedFleet[Client]):
    server_kind = Server

    def __init__(
        self, nodes: Nodes, placement: Placement, recipe: Posttraining, folder: Path, logs: Path
    ) -> None:
        super().__init__(nodes, placement, recipe, folder, logs)
        self.relays = (
            Relays.start(nodes, placement, self.timeout, recipe.parallel.pp)
            if placement.trainer and not placement.colocated
            else None
        )

    def connect(self, source: WeightSource, shipment: Bucketer, *, stale: bool) -> None:
        if problem := self.recipe.rollout.vllm_logprob_problem():
            raise UserError(problem)
        super().connect(source, shipment, stale=stale)

    def _concurrent_requests(self) -> int:
        return CONCURRENT_REQUESTS * self.recipe.rollout.attention_dp

    async def _generate(
        self, client: Client, request: Request, sampling: Sampling, rank: int | None
    ) -> Completion:
        raw, streams = raw_logprobs(self.recipe), self.recipe.rollout.streams
        return await client.complete(request, sampling, raw, self.version, rank, streams)

    def _release(self, client: Client) -> None:
        # Level 1 keeps a copy of the weights on the host. The proof at start-up needs that once: vLLM overwrites
        # weights only with zeros, and discarded ones come back as zeros too, so a missed part would look the same.
        is_proved_next = client is self.servers[0].client and not self.updates
        client.post(f"/sleep?level={1 if is_proved_next else 2}")

    def _resume_weights(self, client: Client) -> None:
        client.post("/wake_up?tags=weights")

    def _resume_cache(self, client: Client) -> None:
        if client.post("/wake_up?tags=kv_cache")["status"] != "awake":
            raise MilepostError("vLLM has its weights and cache back, and is still asleep.")

    def _begin_update(self, server: Processes[Client]) -> None:
        """Idle data-parallel ranks step along with each other, unless they are paused or asleep."""
        if server not in self.asleep:
            mode = "keep" if self.recipe.rollout.streams else "abort"
            server.client.post(f"/pause?mode={mode}&clear_cache=true")
        server.client.post("/start_weight_update")

    def _sender(self, servers: list[Processes[Client]]) -> HandOver | Relayed:
        if self.relays is None:
            return HandOver(self._trainer_ranks(servers), self.bucketer)
        engines = {s.client: [self.relays.slots.index(slot) for slot in s.slots] for s in servers}
        return Relayed(engines, self.relays, bucketer=self.bucketer, stages=self.recipe.parallel.pp)

    def _end_update(self, server: Processes[Client]) -> None:
        server.client.post("/finish_weight_update", weight_version=self.version)
        if server not in self.asleep:
            server.client.post("/resume")

    def _checksums(self, client: Client) -> set[tuple[str, str]]:
        found = client.post("/weight_checker", action="checksum")["checksums"]
        return {(key.rpartition(":")[2], f"{key}:{value}") for key, value in found.items()}

    def _randomize_weights(self, client: Client) -> None:
        client.post("/weight_checker", action="reset")
