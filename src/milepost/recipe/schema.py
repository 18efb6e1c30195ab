"""The recipe: every setting of a run, with its type, default and meaning.

A default never changes, because a run's ID is the hash of the settings that differ from the defaults.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from milepost.recipe.algorithm import Algorithm as Algorithm
from milepost.recipe.algorithm import Overlong as Overlong
from milepost.recipe.lora import Lora
from milepost.recipe.parallel import Parallel as Parallel
from milepost.recipe.problems import MIX, Data, EvalSet, Prompt, Source, Task, Tools
from milepost.recipe.rewards import UNGRADED, Grading, Judging, Rewards
from milepost.recipe.rollout import Rollout as Rollout
from milepost.recipe.section import (
    AnyCase,
    Count,
    Function,
    Name,
    NonNegative,
    Operational,
    Positive,
    Section,
    Whole,
)
from milepost.recipe.teacher import Teacher

Beta = Annotated[float, Field(ge=0, lt=1)]


def _no_zarr(value: Any) -> Any:
    if str(value).lower() == "zarr":
        raise ValueError("should be torch_dist: Megatron-Core no longer has the zarr format")
    return value


class Model(Section):
    source: str
    """A hub id, a folder, a checkpoint, `recipe:NAME` for that recipe's result, or `generated` for random weights."""
    revision: str = "main"
    """The branch, tag or commit of a hub model."""
    load: Annotated[Literal["torch_dist", "bridge"], AnyCase, Operational] = "torch_dist"
    """Whether the trainer starts from the converted checkpoint or straight from the Hugging Face files."""
    sizes: Annotated[dict[str, Any] | None, Operational] = None
    """The model's shape, as `milepost sizes` prints it. With it, a dry run or a rehearsal needs no network."""
    rope_scaling: dict[str, Any] | None = None
    """Replaces the model's own rope scaling in the trainer, the engines and the export. An example is
    `{rope_type: yarn, factor: 4}`."""
    fp8_source: str | None = None
    """A published FP8 copy for the engines to start from. By default the model is quantised here."""
    fp8_revision: str = "main"
    """The branch, tag or commit of `fp8_source`."""


class Train(Section):
    steps: Count = 10
    """The number of training steps. In RL and SFT with a constant learning rate, raising it continues the run."""
    stop_at: Annotated[Count | None, Operational] = None
    """End early at this step, with the schedule of `steps`. Removing it continues the run."""
    epochs: Count | None = None
    """Passes over the data, in place of `steps`. In RL, `steps` becomes epochs × problems / prompts, rounded down."""
    updates: Count = 1
    """Optimiser updates in each step of RL. Each trains on its own share of the step's samples."""
    lr: Positive = 1e-6
    """The learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    """How the learning rate falls to `min_lr` by the last step."""
    min_lr: NonNegative = 0.0
    """The learning rate at the end of the schedule."""
    warmup: Whole = 0
    """Steps over which the learning rate rises to `lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """Adam's decay rates."""
    epsilon: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay, as in AdamW. It applies to everything but norms and biases."""
    grad_clip: Positive = 1.0
    """Gradients are clipped to this norm."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"], AnyCase] = "bf16"
    """The precision of weights and activations. Gradients and the optimiser are always fp32. fp16 scales the
    loss, and is not for RL."""
    fp8: bool = False
    """Whether the layers' matrix products are FP8, with delayed scaling. It needs Transformer Engine."""
    tokens_per_device: Annotated[Count, Operational] = 4096
    """The most tokens of a micro-batch on each device. A longer sample gets a micro-batch of its own."""
    micro_batch: Annotated[Count | None, Operational] = None
    """Samples in a micro-batch, in place of `tokens_per_device`."""
    logprob_micro_batch: Annotated[Count | None, Operational] = None
    """Samples in a micro-batch that needs no backward pass. By default `micro_batch`."""
    logprob_chunk: Annotated[Count, Operational] = 1024
    """How many positions' logits are in memory at one time."""
    recompute: Annotated[bool, Operational] = False
    """Whether each layer's activations are computed again in the backward pass."""
    offload: Annotated[bool | None, Operational] = None
    """Whether weights, gradients and optimiser wait on the host while the engines sample. By default they do
    when the two share accelerators. The reference is always kept on the host."""
    offload_optimizer: Annotated[bool, Operational] = False
    """Whether Adam keeps its state and runs on the host, to save the device's memory. It needs bf16."""
    save_every: Annotated[Count, Operational] = 20
    """Steps between checkpoints. The last step is always saved."""
    keep: Annotated[Count, Operational] = 2
    """How many of the newest checkpoints are kept."""
    async_save: Annotated[bool, Operational] = False
    """Whether SFT or pretraining goes on while a checkpoint is written from a copy in host memory. RL always waits."""
    parallel_load: Annotated[bool, Operational] = False
    """Whether data-parallel ranks each read a part of the weights in a checkpoint, and exchange the parts."""
    checkpoint_format: Annotated[Literal["torch_dist"], AnyCase, BeforeValidator(_no_zarr), Operational] = (
        "torch_dist"
    )
    """The only format there is."""
    gc_every: Annotated[Count | None, Operational] = None
    """Updates between garbage collections. All ranks then pause together, and at no other time."""
    snapshot_every: Annotated[Count | None, Operational] = None
    """Steps between snapshots of the weights alone, which are all kept."""
    eval_every: Annotated[Count | None, Operational] = None
    """Steps between evaluations on the running engines."""

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)


class Cluster(Section):
    nodes: Count = 1
    """The number of nodes that the trainer uses."""
    devices: Count = 1
    """Devices on each node. On a CPU a device is a process."""
    device: Annotated[Literal["auto", "cpu", "cuda", "npu"], AnyCase] = "auto"
    """`auto` takes Ascend NPUs when `torch_npu` is installed, or else GPUs when there are any."""
    memory_gb: Positive = 80
    """The memory of one GPU, for `plan`."""
    timeout_minutes: Positive = 30
    """How long a rank waits for the others in a collective, and an engine may take to start."""


class Guards(Section):
    logprob_gap: Positive | None = 0.5
    """Stop when the engine's and the trainer's log-probabilities differ by more, on average."""
    probe_gap: Positive | Literal["auto"] | None = "auto"
    """The same limit for a probe before the first step. `auto` suits the precision, and is off if `logprob_gap` is."""
    steps_without_signal: Count | None = 10
    """Stop after this many steps in a row in which no group's rewards differ."""


class Wandb(Section):
    project: str
    """Setting a project turns W&B on."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """The run's name in W&B. By default the recipe's name and the run's ID."""
    mode: Annotated[Literal["online", "offline"] | None, AnyCase] = None
    """`offline` logs into the run's folder, for `wandb sync`. By default `WANDB_MODE` decides."""


class Logging(Section):
    wandb: Wandb | None = None
    tensorboard: bool = False
    """Whether the metrics also go to `tensorboard/`."""
    every: Count = 1
    """Steps between lines on the console."""
    rollouts: bool = False
    """Whether every training sample is kept, in `rollouts/`."""


class Profile(Section):
    first_step: Count = 2
    """The first step that is profiled. Step 1 is mostly warm-up."""
    steps: Count = 1
    """How many steps are profiled."""
    ranks: list[Whole] | None = None
    """The trainer's ranks that are profiled. By default all."""
    tool: Annotated[Literal["torch", "nsys"], AnyCase] = "torch"
    """`torch` writes a host trace and a device trace for each rank. `nsys` marks a capture range for Nsight Systems."""


class Pin(Section):
    path: str
    """The setting's value when it was pinned. With another value the pin is ignored."""
    sha256: str
    """The hash of its contents."""


class Training(Section):
    """What every kind of training has, which is all that the trainer knows of a recipe."""

    seed: Whole = 0
    """The random seed. It decides the order of the data, every sampled token, and any generated weights."""
    model: Model
    train: Train = Train()
    parallel: Annotated[Parallel, Operational] = Parallel()
    cluster: Annotated[Cluster, Operational] = Cluster()
    logging: Annotated[Logging, Operational] = Logging()
    profile: Annotated[Profile | None, Operational] = None
    branch: str | None = None
    """Another run's checkpoint to go on from, with its optimiser, its step and its place in the data."""
    keep_optimizer: bool = False
    """Whether training starts with the Adam state of the checkpoint or recipe that `model.source` names."""
    lora: Lora | None = None
    sweep: Annotated[dict[str, Any], Operational] = {}
    """Several runs: `key.path: [values]` for each combination, or `name: {key.path: value}` for named cells."""
    megatron: dict[str, Any] = {}
    """Further fields of Megatron's model, optimiser and data-parallel configs."""
    pins: Annotated[dict[str, Pin], Operational] = {}
    """The hash of each local input. Milepost writes these into a run's own recipe, so do not set them."""


class Posttraining(Training):
    """What RL and SFT have in common: a model that chats, and can be evaluated on problems."""

    prompt: Prompt = Prompt()
    reward: Rewards = "math"
    """`math`, `last_number`, `deepscaler`, `gsm8k`, `choice`, `code`, `judge`, your own function, or parts."""
    grading: Grading = Grading()
    judge: Judging = Judging()
    tools: Tools = {}
    """What the model may call: `calculator`, or typed functions of your own."""
    environment: Function | None = None
    """Your own `async def play(problem, chat)`, which plays an episode and returns its reward."""
    rollout: Rollout = Rollout()
    eval: Annotated[dict[Name, EvalSet], Operational] = {}
    select_on: Annotated[Name | None, Operational] = None
    """The evaluation set on which the best snapshot is chosen. That one is then scored and reported."""

    @model_validator(mode="after")
    def _selects_on_a_set(self) -> Self:
        if self.select_on and self.select_on not in self.eval:
            raise ValueError(
                f"select_on is {self.select_on}, which is no set under eval. Name one, or remove it"
            )
        return self

    @property
    def sources(self) -> dict[str, Task | None]:
        """The sources of training problems, by their names."""
        return {}

    @property
    def tasks(self) -> list[Task | None]:
        return [*self.sources.values(), *self.eval.values()]

    def reward_of(self, protocol: Task | None) -> Rewards:
        fallback = "math" if isinstance(protocol, EvalSet) else UNGRADED
        return (protocol and protocol.reward) or self.reward or fallback

    def prompt_of(self, protocol: Task | None) -> Prompt:
        own = protocol.prompt.model_dump(exclude_none=True) if protocol and protocol.prompt else {}
        return self.prompt.model_copy(update=own)

    def tools_of(self, protocol: Task | None) -> dict[str, str]:
        """Return the tools of a source or an evaluation set or, for None, the recipe's."""
        return self.tools if protocol is None or protocol.tools is None else protocol.tools

    def environment_of(self, protocol: Task | None) -> str | None:
        return (
            self.environment
            if protocol is None or protocol.environment is None
            else protocol.environment or None
        )


class Recipe(Posttraining):
    """Reinforcement learning, and on-policy distillation."""

    reward: Rewards | None = "math"  # type: ignore[assignment]
    """`math`, `last_number`, `deepscaler`, `gsm8k`, `choice`, `code`, `judge`, your own function, or parts. With
    `null` the teacher alone trains, and evaluation sets that name no reward use `math`."""
    data: Data
    mix: dict[Name, Source] = {}
    algorithm: Algorithm = Algorithm()
    teacher: Teacher | None = None
    guards: Annotated[Guards, Operational] = Guards()

    @model_validator(mode="before")
    @classmethod
    def _one_kind_of_data(cls, settings: Any) -> Any:
        if not (isinstance(settings, dict) and settings.get("mix")):
            return settings
        if settings.get("data") not in (None, {"source": MIX}, Data(source=MIX).model_dump()):
            raise ValueError("mix takes the place of data. Remove one of them")
        return settings | {"data": {"source": MIX}}

    @model_validator(mode="after")
    def _something_teaches(self) -> Self:
        if self.teacher is None and self.rollout.samples == 1:
            raise ValueError(
                "rollout.samples is 1, and a prompt's responses are compared with each other. Raise it (8 works), "
                "or add a teacher"
            )
        if self.teacher is None and UNGRADED in map(self.reward_of, self.sources.values()):
            raise ValueError(
                "reward is null, so nothing would teach the model. Name a reward, or add a teacher"
            )
        return self

    @property
    def sources(self) -> dict[str, Task | None]:
        """The sources of the mix by their names or, without a mix, None under an empty name."""
        return dict(sorted(self.mix.items())) or {"": None}

    @property
    def unrewarded(self) -> list[str]:
        """The sources that have neither a reward nor an environment, which returns one."""
        return [
            name
            for name, task in self.sources.items()
            if self.reward_of(task) == UNGRADED and not self.environment_of(task)
        ]

    @property
    def learns_from_rewards(self) -> bool:
        """Whether a reward can give an advantage, which as a rule takes a second response to compare with."""
        compared = self.rollout.samples > 1 or self.algorithm.advantage is not None
        return compared and len(self.unrewarded) < len(self.sources)

    def teacher_settings(self) -> Training:
        """Return the teacher as the trainer's ranks build it. It takes the student's precision and batch sizes."""
        assert self.teacher is not None
        passes = {"precision", "tokens_per_device", "micro_batch", "logprob_micro_batch", "logprob_chunk"}
        return Training(
            model=Model(source=self.teacher.source, sizes=self.teacher.sizes, load=self.model.load),
            train=Train(**self.train.model_dump(include={*passes, "parallel_load"})),
            parallel=self.teacher.parallel,
            cluster=self.cluster.model_copy(update={"nodes": self.teacher.nodes or self.cluster.nodes}),
            megatron={key: value for key, value in self.megatron.items() if key == "attention_backend"},
        )
