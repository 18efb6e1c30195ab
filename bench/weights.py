"""Count the bytes that each rank sends in a weight update under PP 2, and compare what real SGLang then holds.

    python -m bench.weights SCRATCH_DIR

After a step of training, the engine's weights are overwritten and sent twice: by each stage, and all through rank 0.
"""

import shutil
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from milepost.rl.run import RlJob
from milepost.rollout.buckets import Bucketer
from tests.runs import train


@dataclass(frozen=True)
class Counted(Bucketer):
    log: Path = Path()

    def buckets(self, tensors):
        for bucket in super().buckets(tensors):
            with self.log.open("a") as file:
                print(dist.get_rank(), bucket.data.nbytes, file=file)
            yield bucket


def compare(run: RlJob) -> None:
    from bench.weights import Counted  # The ranks cannot find a class of __main__.

    fleet, log, checksums = run.engines, run.folder.path / "bytes.txt", []
    fleet.bucketer, [server], sender = Counted(**vars(fleet.bucketer), log=log), fleet.servers, fleet._sender
    for way, stages in (("Each stage", 2), ("Through rank 0", 1)):
        log.unlink(missing_ok=True)
        fleet._randomize_weights(server.client)
        randomized = fleet._checksums(server.client)
        with patch.object(
            fleet, "_sender", lambda servers, stages=stages: replace(sender(servers), stages=stages)
        ):
            fleet.load_weights()
        checksums.append(fleet._checksums(server.client))
        sent: Counter[str] = Counter()
        for rank, size in map(str.split, log.read_text().splitlines()):
            sent[rank] += int(size)
        shares = ", ".join(f"rank {rank} {size / sent.total():.1%}" for rank, size in sorted(sent.items()))
        print(f"{way}: {sent.total():,} bytes; {shares}; {len(checksums[-1] - randomized)} tensors changed.")
    print(
        f"The {len(checksums[0])} checksums are {'equal' if checksums[0] == checksums[1] else 'NOT equal'}."
    )


if __name__ == "__main__":
    shutil.rmtree(folder := Path(sys.argv[1]).absolute() / "weights", ignore_errors=True)
    settings = [
        "rollout.engine=sglang",
        "cluster.devices=2",
        "cluster.nodes=2",
        "parallel.pp=2",
        "parallel.ep=2",
    ]
    settings += ["rollout.nodes=1", "rollout.engine_devices=2", "rollout.bucket_mib=0.2", "train.steps=2"]
    with patch.object(RlJob, "send_weights", compare):
        train(folder / "run", *settings, "guards.logprob_gap=1e-4")
