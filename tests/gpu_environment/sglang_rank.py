"""The first rank of an SGLang engine on make-believe H100s: `python -m` this module, with the engine's arguments.

SGLang's own scheduler starts, loads tensors of our names and shapes, takes an update, and runs one prefill and one
decoding step.
No graph is captured. The last line of the output says in JSON what was chosen, and which kernels would have run.
"""

import json
import os
import sys
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from milepost.models import Architecture, read_config
from milepost.rollout.sglang import routes, server
from milepost.rollout.sglang.fleet import NEVER_SENT
from milepost.weights.shards import SCALE
from tests.gpu_environment import h100


def our_tensors(folder):
    fp8 = "quantization_config" in read_config(folder)
    for name, spec in Architecture.read(folder).tensors().items():
        if fp8 and spec.quantized:
            yield name, torch.empty(spec.shape, dtype=torch.float8_e4m3fn, device="meta")
            yield (
                name + SCALE,
                torch.empty([-(-size // 128) for size in spec.shape], dtype=torch.float32, device="meta"),
            )
        else:
            yield name, torch.empty(spec.shape, dtype=torch.bfloat16, device="meta")


def set_cache_scales(_, layer):
    """Give an FP8 model's cache the scales of 1 that SGLang would, after comparing values that we do not have."""
    layer.k_scale_float = layer.v_scale_float = 1.0
    for scale in (layer.k_scale, layer.v_scale):
        scale.copy_(torch.ones(()))


def leave_out_what_needs_a_device(folder):
    import deep_ep
    import flashinfer
    import torch_memory_saver

    from tests.gpu_environment.deepep import Buffer

    deep_ep.Buffer, torch_memory_saver.torch_memory_saver = Buffer, MagicMock()
    for name, module in [*sys.modules.items()]:  # It would refuse the meta device.
        if name.startswith(flashinfer.__name__) and "get_compute_capability" in vars(module):
            module.get_compute_capability = lambda _: (h100.PROPERTIES.major, h100.PROPERTIES.minor)

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.model_executor.runner import DecodeCudaGraphRunner, PrefillCudaGraphRunner
    from sglang.srt.model_loader import loader

    join = GroupCoordinator.__init__
    GroupCoordinator.__init__ = lambda group, **options: join(
        group, **options | {name: False for name in options if name.startswith("use_")}
    )
    DecodeCudaGraphRunner.capture = PrefillCudaGraphRunner.capture = lambda _: None
    layer.get_global_expert_location_metadata = lambda: None  # Its table would be on the meta device.
    BaseKVCacheMethod.process_weights_after_loading = set_cache_scales
    deepep._is_mnnvl_fabric_supported = lambda: False
    loader.initialize_dummy_weights = lambda model: model.load_weights(our_tensors(folder))


def plan_the_delta_rule_from_the_hosts_lengths():
    """SGLang reads them back from the GPU, where ours are zeros."""
    from sglang.srt.layers.attention.linear.kernels import gdn_flashinfer

    plan = gdn_flashinfer.maybe_build_flashinfer_checkpoint_plan

    def plan_on_host(batch, *rest):
        names = ("extend_seq_lens", "extend_prefix_lens", "mamba_track_seqlens")
        lengths = {name: torch.as_tensor(getattr(batch, f"{name}_cpu")) for name in names}
        plan(
            SimpleNamespace(**lengths, mamba_track_mask=torch.as_tensor(batch.mamba_prefill_track_mask_cpu)),
            *rest,
        )

    gdn_flashinfer.maybe_build_flashinfer_checkpoint_plan = plan_on_host


def start(line):
    from sglang.srt.entrypoints.engine import _set_envs_and_config
    from sglang.srt.managers.scheduler import Scheduler, SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    arguments = server.parse([*line, "--load-format=dummy"])
    arguments.resolve_once()
    _set_envs_and_config(arguments)
    arguments.check_server_args()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=0, gpu_id=0))
    return Scheduler(arguments, PortArgs.init_new(arguments))


def missed_by_an_update(runner, folder):
    """Send the weights again. Our start-up proof, or an engine's sleep, would destroy what that does not write."""
    from sglang.srt.utils.weight_checker import _is_skip_weight_check

    h100.written.clear()
    runner.weight_updater.begin_weight_update()
    runner.model.load_weights(our_tensors(folder))
    runner.weight_updater.end_weight_update(run_post_load=True)
    buffers = [item for item in runner.model.named_buffers() if not _is_skip_weight_check(*item)]
    parameters = runner.model.named_parameters()
    tensors = [item for item in (*parameters, *buffers) if not any(part in item[0] for part in NEVER_SENT)]
    return [name for name, tensor in tensors if tensor.untyped_storage()._cdata not in h100.written]


def sample(scheduler, with_routes):
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    runner = scheduler.tp_worker.model_runner
    runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None
    sampling = SamplingParams(max_new_tokens=4, top_p=0.95, top_k=20)
    sampling.normalize(None)
    unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
    scheduler.schedule_stream = torch.cuda.Stream()
    scheduler.handle_generate_request(
        TokenizedGenerateReqInput(
            rid="0",
            input_ids=array("q", range(100)),
            sampling_params=sampling,
            return_logprob=True,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            return_routed_experts=with_routes,
            **dict.fromkeys(unused),
        )
    )
    for _ in range(2):
        plan = scheduler.get_next_batch_to_run(scheduler.running_batch, scheduler.last_batch)
        scheduler.running_batch, scheduler.last_batch = plan.running_batch, plan.batch_to_run
        yield plan.batch_to_run.forward_mode.name
        scheduler.run_batch(plan.batch_to_run)


@torch.no_grad()
def main(line):
    h100.install()
    server.keep_megatron_out()
    leave_out_what_needs_a_device(folder := Path(line[0].removeprefix("--model-path=")))
    plan_the_delta_rule_from_the_hosts_lengths()
    if server.NUMBER_ROUTERS in os.environ:
        routes.install()
    scheduler = start(line)
    model = scheduler.tp_worker.model_runner.model
    found = {
        "missed": missed_by_an_update(scheduler.tp_worker.model_runner, folder),
        "steps": list(sample(scheduler, "--enable-return-routed-experts" in line)),
        "weights": sum(parameter.nbytes for parameter in model.parameters()),
        "kernels": h100.kernels,
    }
    print(json.dumps(found, default=sorted), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
    os._exit(0)  # The scheduler's threads would wait for a server.
