"""The section of a recipe that says how responses are sampled, and by what."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from milepost.recipe.section import AnyCase, Count, Operational, Positive, Section, Share, Whole

VLLM_MIN_TEMPERATURE = 0.01
"""vLLM raises a lower one to this, unless it is 0."""
MAX_AHEAD = 64


def _steps(value: Any) -> Any:
    """Check a number of steps ahead. 1 becomes `true`, so that both name the same run."""
    if isinstance(value, int) and not 0 <= value <= MAX_AHEAD:
        raise ValueError(f"should be true, false or a number of steps up to {MAX_AHEAD}")
    return bool(value) if value in (0, 1) else value


class Rollout(Section):
    engine: Annotated[Literal["local", "sglang", "vllm"], AnyCase] = "local"
    """The inference engine that samples the responses."""
    fp8: bool = False
    """Whether the engines sample with block-FP8 weights."""
    prompts: Count = 4
    """The number of prompts in each step."""
    samples: Count = 8
    """The number of responses to each prompt. They are compared with each other, so one is enough only with a
    teacher."""
    max_tokens: Count = 1024
    """The most tokens in a response. With several turns it counts everything after the prompt, tool results
    included."""
    max_turns: Count = 8
    """The most replies in an episode with tools or an environment."""
    max_turn_tokens: Count | None = None
    """The most tokens in a single reply."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a reply, and are part of it."""
    tool_seconds: Positive = 30
    """How long one call of a tool may take."""
    tool_characters: Count = 4000
    """How many characters of a tool's result the model is shown."""
    temperature: Positive = 1.0
    """Logits are divided by it, in the engine and in the trainer."""
    top_p: Share = 1.0
    """Sample among the likeliest tokens that hold this share of the probability."""
    top_k: Count | None = None
    """Sample among this many likeliest tokens."""
    routing_replay: bool = False
    """Whether the trainer sends each token to the experts that the engine chose."""
    ahead: Annotated[bool | Annotated[int, Field(ge=2, le=MAX_AHEAD)], BeforeValidator(_steps)] = False
    """How many steps old the weights that sample may be. With `true`, or 1, the next step is sampled while this one
    trains. With more, the engines never wait, responses go on across updates, and the run depends on timing."""
    deterministic: bool | None = None
    """Whether a sample is the same in any batch, which is slower. Only then does SGLang honour seeds. By
    default only for SGLang on a CPU."""
    nodes: Annotated[Whole, Operational] = 0
    """Further nodes for the engines. With 0 they take turns with the trainer on its devices."""
    engine_devices: Annotated[Count, Operational] = 1
    """The devices of each engine. This is its attention's tensor parallelism × `attention_dp`."""
    memory_fraction: Annotated[Share, Operational] = 0.7
    """The share of a device's memory that SGLang or vLLM takes for weights and cache."""
    attention_dp: Annotated[Count, Operational] = 1
    """Data-parallel attention ranks in an SGLang or vLLM engine."""
    ep: Annotated[Count, Operational] = 1
    """Expert parallelism in an SGLang engine. In a vLLM engine, 1 or `engine_devices`."""
    deepep: Annotated[Literal["auto", "normal", "low_latency"] | None, Operational] = None
    """Turns on DeepEP's communication between experts, in this mode."""
    graph_sizes: Annotated[list[Count], Operational] = []
    """The batch sizes for which SGLang or vLLM captures graphs."""
    bucket_mib: Annotated[Positive, Operational] = 512
    """Weights go to the engines in buckets of this many MiB."""
    python: Annotated[str | None, Operational] = None
    """The Python of vLLM's environment. By default the one that `make env-vllm` builds."""
    options: dict[str, Any] = {}
    """Further flags of the engine, by name."""

    @property
    def streams(self) -> bool:
        """Whether the engines sample without a break."""
        return self.ahead > 1

    def vllm_logprob_problem(self) -> str | None:
        """Say why vLLM cannot give log-probabilities from after the temperature and before truncation."""
        if self.temperature == 1 or (self.top_p == 1 and self.top_k is None):
            return None
        return (
            "vLLM gives log-probabilities from before the temperature or from after top-p and top-k, so it cannot "
            f"train at rollout.temperature={self.temperature:g} with truncation; set the temperature to 1, remove "
            "rollout.top_p and rollout.top_k, or set rollout.engine to sglang."
        )
