"""miles' flags for batches, the optimiser and saving."""

from milepost.errors import UserError
from milepost.importing import pacing
from milepost.importing.ledger import Ledger


def read(ledger: Ledger) -> None:
    prompts = ledger.needed("--rollout-batch-size", ledger.count("--rollout-batch-size"))
    samples = ledger.count("--n-samples-per-prompt", 1)
    ledger.put("rollout.prompts", prompts)
    ledger.put("rollout.samples", samples, "--n-samples-per-prompt")
    stated, whole = ledger.count("--num-steps-per-rollout"), prompts * samples
    updates = pacing.put_updates(
        ledger, whole, "--global-batch-size", max(1, whole // (stated or 1)), "samples"
    )
    if stated not in (None, updates):
        raise UserError(f"--num-steps-per-rollout is {stated}, and the batch sizes give {updates}.")
    if steps := ledger.count("--num-rollout"):
        ledger.put("train.steps", steps)
        ledger.pass_over("--num-rollout takes its place", "--num-epoch")
    else:
        ledger.put("train.epochs", ledger.needed("--num-rollout or --num-epoch", ledger.count("--num-epoch")))
    ledger.require("--optimizer", "adam", "adam", "The optimiser is Adam.")
    ledger.put("train.betas", [ledger.number("--adam-beta1", 0.9), ledger.number("--adam-beta2", 0.999)])
    schedules = {name: name for name in ("constant", "linear", "cosine")}
    ledger.put("train.schedule", ledger.choose("--lr-decay-style", "linear", schedules))
    warmup, rest = divmod(ledger.limit("--lr-warmup-iters") or 0, updates)
    if rest:
        ledger.leave_out(
            "--lr-warmup-iters", f"train.warmup counts whole rollouts, of {updates} updates each."
        )
    ledger.put("train.warmup", warmup)
    if ledger.switch("--use-dynamic-batch-size"):
        ledger.put(
            "train.tokens_per_device",
            ledger.needed("--max-tokens-per-gpu", ledger.count("--max-tokens-per-gpu")),
        )
    else:
        ledger.put("train.micro_batch", ledger.count("--micro-batch-size", 1))
    ledger.pass_over("One setting sizes the micro-batches", "--micro-batch-size", "--*max-tokens-per-gpu")
    ledger.put("train.logprob_chunk", ledger.limit("--log-probs-chunk-size"))
    ledger.put("train.async_save", ledger.switch("--async-save"))
    pacing.put_saving(
        ledger, steps, ledger.count("--save-interval"), ledger.count("--keep-recent-checkpoints")
    )
    if ledger.choose("--train-backend", "megatron", {"megatron": False, "fsdp": True}):
        ledger.notes.append(
            "miles would shard with FSDP. Here Megatron trains: `plan` says if it needs `parallel`."
        )
        ledger.put("train.recompute", ledger.switch("--gradient-checkpointing"))
        ledger.put("train.schedule", ledger.choose("--lr-decay-style", "constant", schedules))
        ledger.notes.append(
            "FSDP has its own defaults for the optimiser. Check those that the script leaves out."
        )
    always = (
        "--balance-data",
        "--bf16",
        "--accumulate-allreduce-grads-in-fp32",
        "--use-distributed-optimizer",
    )
    ledger.pass_over("Milepost does so anyway", *always, "--use-fault-tolerance")
