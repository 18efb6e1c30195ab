"""The first rank of a vLLM engine on make-believe H100s. vLLM's Python runs this module, with the engine's command.

vLLM's own worker starts, builds the model and chooses its kernels. The last line of the output says in JSON which.
"""

import json
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

from tests.gpu_environment import h100


def leave_out_what_needs_a_device():
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins = {"cuda": lambda: "vllm.platforms.cuda.CudaPlatform"}

    from vllm.distributed import parallel_state
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.model_executor.model_loader import dummy_loader
    from vllm.v1.worker.gpu_worker import Worker

    join = GroupCoordinator.__init__
    GroupCoordinator.__init__ = lambda group, **options: join(
        group, **options | {"use_message_queue_broadcaster": False}
    )
    parallel_state.in_the_same_node_as = lambda group, *_, **__: [rank < 8 for rank in range(group.size())]
    os.environ |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    dummy_loader.initialize_dummy_weights = lambda *_, **__: None
    Worker._maybe_get_memory_pool_context = lambda *_, **__: nullcontext()


@torch.no_grad()
def main(program, *line):
    h100.install()
    leave_out_what_needs_a_device()
    from vllm import AsyncEngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    sys.path.insert(0, str(Path(program).parent))
    parsed = runpy.run_path(program)["parse"]([*line, "--load-format=dummy", "--disable-custom-all-reduce"])
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    wrapper = WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": "env://", "is_driver_worker": True}
    wrapper.init_worker([{"vllm_config": config, "shared_worker_lock": nullcontext(), **place}])
    wrapper.init_device()
    with set_current_vllm_config(config):
        wrapper.worker.load_model()
    model = wrapper.worker.get_model()
    attention = {type(module.impl).__name__ for module in model.modules() if hasattr(module, "impl")}
    methods = {module.quant_method for module in model.modules() if hasattr(module, "quant_method")}
    found = {
        "weights": sum(parameter.nbytes for parameter in model.parameters()),
        "attention": sorted(attention),
        "experts": sorted(
            {each.unquantized_backend.name for each in methods if hasattr(each, "unquantized_backend")}
        ),
        "receiver": type(wrapper.worker.weight_transfer_engine).__name__,
    }
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
