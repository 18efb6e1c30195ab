"""The section of a recipe that says how rewards become a loss."""

from typing import Annotated, Literal

from pydantic import Field

from milepost.recipe.section import AnyCase, Count, Function, NonNegative, Positive, Section, Whole


class Overlong(Section):
    tokens: Count
    """The penalty grows from 0 over this many last tokens before `rollout.max_tokens`."""
    penalty: Positive = 1.0
    """What a response of `rollout.max_tokens` loses."""


class Masking(Section):
    level: Annotated[Literal["token", "response", "geometric"], AnyCase] = "token"
    """What masked importance sampling weighs by: each token's ratio of the trainer's probability to the
    engine's, the product of a response's ratios, or their geometric mean."""
    low: Annotated[NonNegative, Field(lt=1)] = 0.5
    """Below this ratio there is no policy loss."""
    high: Annotated[float, Field(gt=1)] = 2.0
    """Above this ratio there is no policy loss."""


class Algorithm(Section):
    name: Annotated[Literal["grpo", "gspo", "cispo", "sapo"], AnyCase] = "grpo"
    """The policy loss. GRPO has an importance ratio for each token, and GSPO one for each response. CISPO clips
    the ratio but keeps every token's gradient, and SAPO has a smooth gate in place of the clip."""
    clip: Positive = 0.2
    """The ratio is clipped at 1 − `clip`, and at 1 + `clip` unless `clip_high` is set."""
    clip_high: Positive | None = None
    """The ratio is clipped from above at 1 + `clip_high`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage A is negative, a token's loss is at most `dual_clip` × |A|."""
    sapo_positive: Positive = 1.0
    """The temperature of SAPO's gate where the advantage is positive."""
    sapo_negative: Positive = 1.05
    """The temperature of SAPO's gate where the advantage is not positive."""
    average: Annotated[Literal["sample", "token", "constant"], AnyCase] = "sample"
    """Whether every sample or every token of an update weighs the same. `constant` is Dr. GRPO's: the sum is
    divided by samples × `rollout.max_tokens`."""
    divide_by_std: bool = True
    """Whether advantages are divided by their group's standard deviation."""
    kl: NonNegative | None = None
    """The coefficient of the KL loss against the starting weights. 0 only logs it."""
    entropy: NonNegative = 0.0
    """The coefficient of the entropy bonus."""
    tis: bool = False
    """Truncated importance sampling, which corrects for the gap between engine and trainer."""
    tis_cap: Positive = 2.0
    """The largest weight of truncated importance sampling."""
    mis: Masking | None = None
    old_logprobs: Annotated[Literal["trainer", "engine"], AnyCase] = "trainer"
    """Whose log-probabilities the ratio is taken against. Using the engine's saves a forward pass."""
    resample: Whole = 0
    """How many further rounds of prompts may be drawn to replace groups that the filter drops."""
    retire_after: Count | None = None
    """A problem is no longer drawn once this many of its groups in a row were all correct."""
    overlong: Overlong | None = None
    """DAPO's penalty for responses near the length limit."""
    advantage: Function | None = None
    """Your own function that turns one group's rewards into its advantages."""
    policy_loss: Function | None = None
    """Your own function that gives each token a loss, from the log-probabilities, the old ones and the advantage."""
    group_filter: Function | None = None
    """Your own function that says whether to keep a group. By default its rewards must differ."""

    @property
    def corrects_for_engine(self) -> bool:
        """Whether the loss takes the engine's log-probabilities into account."""
        return bool(self.tis or self.mis or self.old_logprobs == "engine")
