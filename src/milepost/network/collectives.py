"""Collectives of plain values. torch's own would unpickle what arrives on a port that takes no secret."""

from typing import Any

import msgspec
import torch
import torch.distributed as dist


def all_gather_values(value: Any) -> list[Any]:
    """Return every rank's value, which may hold numbers, text, bytes, lists and mappings."""
    return _gather(value, everywhere=True)


def gather_values(value: Any) -> list[Any]:
    """Return every rank's value on rank 0, and an empty list on the others."""
    return _gather(value, everywhere=False)


def _gather(value: Any, *, everywhere: bool) -> list[Any]:
    device, ranks = dist.distributed_c10d._get_object_coll_device(), dist.get_world_size()
    own = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8).to(device)
    sizes = torch.zeros(ranks, dtype=torch.long, device=device)
    sizes[dist.get_rank()] = len(own)
    dist.all_reduce(sizes)
    padded = torch.nn.functional.pad(own, (0, int(sizes.max()) - len(own)))
    parts = [torch.empty_like(padded) for _ in range(ranks if everywhere or dist.get_rank() == 0 else 0)]
    if everywhere:
        dist.all_gather(parts, padded)
    else:
        dist.gather(padded, parts or None)
    return [
        msgspec.msgpack.decode(part[:size].cpu().numpy().data)
        for part, size in zip(parts, sizes.tolist(), strict=False)
    ]
