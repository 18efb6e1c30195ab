"""miles' flags for the nodes and for SGLang."""

from milepost.importing import pacing
from milepost.importing.ledger import Ledger
from milepost.importing.words import SECRET


def read_nodes(ledger: Ledger) -> None:
    devices = ledger.count("--actor-num-gpus-per-node", 8)
    ledger.put("cluster.nodes", ledger.count("--actor-num-nodes", 1))
    ledger.put("cluster.devices", devices)
    ledger.put("cluster.device", "cuda")
    if ledger.switch("--colocate"):
        ledger.put("train.offload", False if ledger.switch("--no-offload-train") else None)
        shared = (
            "--rollout-num-gpus",
            "--num-gpus-per-node",
            "--offload",
            "--offload-train",
            "--offload-rollout",
        )
        ledger.pass_over("They follow from --colocate", *shared)
        return
    serving = ledger.needed("--rollout-num-gpus or --colocate", ledger.count("--rollout-num-gpus"))
    pacing.put_engine_nodes(ledger, serving, "--rollout-num-gpus")
    if ledger.count("--num-gpus-per-node", 8) != devices:
        ledger.notes.append(
            f"In place of --num-gpus-per-node, each node is asked for the trainer's {devices} devices."
        )


def read(ledger: Ledger) -> None:
    ledger.put("rollout.engine", "sglang")
    ledger.put("rollout.routing_replay", ledger.switch("--use-rollout-routing-replay"))
    ledger.put("rollout.bucket_mib", ledger.count("--update-weight-buffer-size", 512 << 20) / 2**20)
    ledger.put("rollout.deterministic", ledger.switch("--sglang-enable-deterministic-inference") or None)
    ledger.put("rollout.ep", ledger.count(ledger.either("--sglang-ep-size", "--sglang-expert-parallel-size")))
    ranks = ledger.count(dp := ledger.either("--sglang-dp-size", "--sglang-data-parallel-size"), 1)
    if ledger.switch("--sglang-enable-dp-attention"):
        ledger.put("rollout.attention_dp", ranks)
        ledger.pass_over("Milepost does so anyway", "--sglang-enable-dp-lm-head")
    elif ranks > 1:
        ledger.leave_out(dp, "Without DP attention, use more engines.")
    if ledger.switch("--sglang-enable-ep-moe"):  # This and the next are older spellings.
        ledger.put("rollout.ep", ledger.settings["rollout"]["engine_devices"])
    if ledger.switch("--sglang-enable-deepep-moe") or ledger.given.get("--sglang-moe-a2a-backend") == [
        "deepep"
    ]:
        ledger.words("--sglang-moe-a2a-backend")
        ledger.put("rollout.deepep", ledger.text("--sglang-deepep-mode", "auto"), "--sglang-deepep-mode")
        rollout = ledger.settings["rollout"]
        rollout.setdefault("ep", rollout["engine_devices"])  # As SGLang then sets it.
    if sizes := ledger.value(
        name := ledger.either("--sglang-cuda-graph-bs-decode", "--sglang-cuda-graph-bs")
    ):
        ledger.put("rollout.graph_sizes", sizes if isinstance(sizes, list) else [sizes], name)
    routing = ("--sglang-server-concurrency", "--sglang-router-*", "--use-miles-router", "--use-slime-router")
    ledger.pass_over("Milepost sends requests to the engines itself", *routing)
    for name in ledger.names("--sglang-*"):
        if not SECRET.search(name) and name != "--sglang-config":
            ledger.put(
                f"rollout.options.{name.removeprefix('--sglang-').replace('-', '_')}", ledger.value(name)
            )
