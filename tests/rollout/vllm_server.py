"""Runs vLLM on a CPU for each caller of a socket, in a fork of a process that has imported it already.

The engine is vLLM's own: server, scheduler, workers, and the model runner that it uses on a GPU. That runner's
Triton kernels, the sampler's among them, run in Triton's interpreter. vllm_build.py compiles the others.
"""

import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # Otherwise vLLM turns Triton off when it finds no driver.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # With any value, workers may share a NUMA node.
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # Under TP, one small function would take half a minute to compile.
    "RES_OPTIONS": "attempts:0",  # Under DP, torch's store would ask the name server about 127.0.0.1.
    # Until a caller brings the environment of an engine, these keep the imports off the network.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}

import gc
import runpy
import signal
import sys
from multiprocessing.connection import Listener
from pathlib import Path
from unittest.mock import patch

import vllm.entrypoints.cli.serve
import vllm.v1.worker.cpu_worker
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.sample.ops import topk_topp_sampler

from tests.rollout import vllm_stand_in


def repack_experts_after_updates():
    """vLLM packs the experts' weights for its CPU kernel only at the start, and would misread later ones."""
    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def set_up_afresh(method, **given):
        method.moe_kernel = None
        set_up(method, **given)

    UnquantizedFusedMoEMethod._setup_kernel = set_up_afresh


def prepare():
    """Change what vLLM needs changed here, and do once what every engine would otherwise repeat."""
    # Triton's interpreter cannot run the kernel for top-p and top-k. vLLM has the same in torch.
    topk_topp_sampler.HAS_TRITON = False
    repack_experts_after_updates()
    vllm_stand_in.install()
    # Each new process would import vLLM again: the core, a worker, and one that inspects the model's class.
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    with patch.dict(os.environ, VLLM_SERVER_DEV_MODE="1"):  # Building an app imports its routes.
        build_app(make_arg_parser(FlexibleArgumentParser()).parse_args([]), ("generate",))
    gc.freeze()  # vLLM collects garbage often as it starts, and would search all that is imported.


def fork_for_each_caller(address):
    """Return a caller's connection, in a process that leads a new group. The first process never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = Listener(address)
    while True:
        caller = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            return caller
        caller.close()


def tie_to(caller):
    """Return in a child. When it ends or the caller hangs up, the whole group is killed, as a `Host` would."""
    if child := os.fork():
        while not (caller.poll(0.1) or os.waitpid(child, os.WNOHANG)[0]):
            pass
        os.killpg(0, signal.SIGKILL)


def run(arguments, environment, log):
    """Do what `python` would do with these arguments."""
    os.environ |= environment
    with Path(log).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent))
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    prepare()
    caller = fork_for_each_caller(sys.argv[1])
    call = caller.recv()
    tie_to(caller)
    run(*call)
