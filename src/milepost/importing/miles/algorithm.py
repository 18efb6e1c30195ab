"""miles' flags for the loss."""

from milepost.importing import pacing
from milepost.importing.ledger import Ledger


def read(ledger: Ledger) -> None:
    losses = {name: name for name in ("grpo", "gspo", "cispo")}
    ledger.put("algorithm.name", ledger.choose("--advantage-estimator", "grpo", losses))
    ledger.put("algorithm.old_logprobs", "engine" if ledger.switch("--use-rollout-logprobs") else None)
    ledger.put("algorithm.average", "token" if ledger.switch("--calculate-per-token-loss") else "sample")
    ledger.put("algorithm.divide_by_std", not ledger.switch("--disable-grpo-std-normalization"))
    ledger.put("algorithm.tis", ledger.switch("--use-tis"))
    ledger.require("--tis-clip-low", 0, 0, "The weight of importance sampling is capped only from above.")
    ledger.require("--kl-coef", 0, 0, "KL is a loss, and never part of the reward.")
    ledger.require(
        "--loss-type", "policy_loss", "policy_loss", "Write another loss as algorithm.policy_loss."
    )
    if ledger.switch("--use-kl-loss"):
        ledger.carry({"--kl-loss-coef": ("algorithm.kl", 0.0)})
        if ledger.number("--kl-loss-coef") or ledger.given.get("--kl-loss-type") == ["low_var_kl"]:
            ledger.require("--kl-loss-type", "k1", "low_var_kl", "The KL estimate is low_var_kl.")
        else:
            ledger.notes.append("The KL that is logged is low_var_kl, whatever --kl-loss-type is.")
    ledger.pass_over("They have no effect on the loss here", "--kl-loss-coef", "--kl-loss-type")
    if path := ledger.text(name := "--dynamic-sampling-filter-path"):
        if path.endswith(".check_reward_nonzero_std"):
            pacing.put_endless_resampling(ledger, name)
            ledger.pass_over("Each round draws rollout.prompts", "--over-sampling-batch-size")
        else:
            ledger.leave_out(name, "Write the filter as algorithm.group_filter.")
