"""From the trainer's ranks straight into SGLang's. No weight passes through the driver or the disk.

Both senders run on every rank of the trainer. An engine that dies is left out from then on, while the
ranks finish the stream together, and rank 0 returns which engines missed the update.
"""

import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import torch.distributed as dist

from milepost.devices.kinds import DEVICES
from milepost.network.stores import serve_store
from milepost.rollout import transfer
from milepost.rollout.buckets import Bucket
from milepost.rollout.sglang.client import Client
from milepost.rollout.stages import Missed, StageSender

_OPTIONS = {"load_format": "flattened_bucket", "flush_cache": False}
_groups: dict[str, dist.ProcessGroup] = {}


@dataclass(frozen=True)
class Broadcast(StageSender):
    """To engines on other devices. Each stage's first rank broadcasts in a group with all the engines' ranks."""

    engines: list[Client]
    engine_ranks: int
    group: str
    """Names this set of engines. Its process groups are made once."""
    addresses: list[str]
    """Of each stage's first rank."""
    timeout: timedelta

    def begin(self, bucket: Bucket, stage: int, missed: Missed) -> Callable[[], Missed]:
        """Begin an update. A group breaks with any of its members, and then all engines have missed it."""
        if missed:
            return lambda: missed
        name, pool = f"{self.group}-{stage}", ThreadPoolExecutor(len(self.engines))
        if name not in _groups:
            _groups[name] = self._form_group(
                name, self.addresses[stage], pool, DEVICES[bucket.data.device.type].backend
            )
        description = {
            "names": [entry.name for entry in bucket.entries],
            "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in bucket.entries],
            "shapes": [entry.shape for entry in bucket.entries],
        }
        route = "/update_weights_from_distributed"
        replies = [
            pool.submit(e.post, route, group_name=name, **description, **_OPTIONS) for e in self.engines
        ]
        pool.shutdown(wait=False)
        broadcast = _groups[name].broadcast(bucket.data, 0)

        def wait() -> Missed:
            with suppress(RuntimeError):  # gloo's answer when the group breaks.
                broadcast.wait()
                if all(transfer.succeeded(reply) for reply in replies):
                    return []
            dist.destroy_process_group(_groups.pop(name))
            return list(range(len(self.engines)))

        return wait

    def end(self, missed: Missed) -> list[Client]:
        return [self.engines[place] for place in missed]

    def _form_group(
        self, name: str, address: str, pool: ThreadPoolExecutor, backend: str
    ) -> dist.ProcessGroup:
        store, size = serve_store(address, self.timeout), 1 + len(self.engines) * self.engine_ranks
        place = {"master_address": address, "master_port": store.port, "world_size": size}
        joined = [
            pool.submit(
                engine.post,
                "/init_weights_update_group",
                **place,
                rank_offset=1 + index * self.engine_ranks,
                group_name=name,
                backend=backend,
            )
            for index, engine in enumerate(self.engines)
        ]
        group = transfer.side_group(name, store, 0, size, backend, self.timeout)
        for reply in joined:
            reply.result()
        return group


class HandOver(transfer.HandOver[Client]):
    def handle(self, bucket: Bucket) -> str:
        ends = accumulate(entry.size for entry in bucket.entries)
        metadata = [
            SimpleNamespace(**vars(entry), start_idx=end - entry.size, end_idx=end, numel=entry.size)
            for entry, end in zip(bucket.entries, ends, strict=True)
        ]
        pickled = ForkingPickler.dumps({"flattened_tensor": bucket.data, "metadata": metadata})
        return base64.b64encode(pickled).decode()

    def post(self, engine: Client, handles: list[str]) -> None:
        engine.post("/update_weights_from_tensor", serialized_named_tensors=handles, **_OPTIONS)
