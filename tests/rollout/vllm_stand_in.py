"""Stands in for three things that vLLM's workers do only on a GPU: sleep, uneven collectives, and split experts."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.model_loader.weight_checksum import zero_weights
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

_freed = set()
_apply_experts = CPUUnquantizedExperts.apply


def install():
    CPUWorker.sleep, CPUWorker.wake_up = _sleep, _wake_up
    CPUWorker.start_weight_update, CPUWorker.execute_model = _start_weight_update, _execute_model
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather, _reduce_and_scatter
    CPUUnquantizedExperts.apply = _apply_own_experts


def _sleep(worker, level):
    """Lose the weights, as a GPU does. What would touch freed memory there fails an assertion here."""
    assert level == 2 or not hasattr(worker, "has_slept"), "Level 1 copies the weights to the host."
    worker.has_slept = True
    _freed.update(("weights", "kv_cache"))
    if level == 2:
        zero_weights(worker.get_model())


def _wake_up(_, tags):
    _freed.difference_update(tags)


def _start_weight_update(worker):
    assert "weights" not in _freed, "The weights have no memory."
    Worker.start_weight_update(worker)


def _execute_model(worker, work):
    assert not (_freed and work.total_num_scheduled_tokens), f"There is no memory for {_freed}."
    return Worker.execute_model(worker, work)


def _gather(group, tensors, dim, sizes):
    """Join each tensor's parts from all data-parallel ranks, which hold different numbers of tokens."""
    parts = [None] * group.world_size
    dist.all_gather_object(parts, [tensor.clone() for tensor in tensors], group.device_group)
    return [torch.cat(each, dim) for each in zip(*parts, strict=True)]


def _reduce_and_scatter(group, tensor, dim, sizes):
    return group.all_reduce(tensor.clone()).split(sizes, dim)[group.rank_in_group]


def _apply_own_experts(experts, *, topk_ids, topk_weights, expert_map, **others):
    """Give no weight to the experts of other ranks. The CPU's kernel takes every expert to be its own."""
    if expert_map is not None:
        own = expert_map[topk_ids]
        topk_ids, topk_weights = own.clamp(min=0), topk_weights * (own >= 0)
    _apply_experts(experts, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)
