"""The teacher of on-policy distillation, which scores the tokens that the student sampled."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.console import say
from milepost.data import Chat
from milepost.environments import Episode
from milepost.errors import UserError
from milepost.models import read_config
from milepost.plan.vocabulary import vocabulary_problem
from milepost.recipe import Prompt, Recipe
from milepost.recipe.references import TEMPLATES
from milepost.rl.samples import example_of
from milepost.trainer.batch import Example
from milepost.trainer.group import FrozenGroup

IMPOSSIBLE = -30.0
"""The log-probability of a token that the teacher cannot give. It is finite, so that the loss is."""


class Teacher:
    """Its distribution is over the student's tokens, at the student's temperature.

    Where it would end a turn with a token on which the student does not stop, that probability goes to the
    student's own end. Otherwise the student would learn never to stop.
    """

    def __init__(self, recipe: Recipe, nodes: Nodes, placement: Placement, hf: Path) -> None:
        self.hf, self.temperature = hf, recipe.rollout.temperature
        self.ranks = FrozenGroup(nodes, placement.teacher, recipe.teacher_settings(), "teacher")
        self.parks = placement.teacher == placement.trainer and bool(
            nodes.device != "cpu" or recipe.train.offload
        )
        # It reads the student's tokens, so it needs no template of its own.
        self.chat = Chat(hf, Prompt(template_file=str(TEMPLATES / "plain.jinja")))
        self.rows: int = read_config(hf)["vocab_size"]

    def build(self, converted: Path | None) -> None:
        """Load the weights, and leave shared devices free."""
        self.ranks.build(self.hf, converted)
        if self.parks:
            self.ranks.call("park")

    def match(self, student: Chat, stops: Collection[int]) -> None:
        """Check the student's vocabulary, and take note of the tokens that end its turns."""
        if problem := vocabulary_problem(student.tokenizer.get_vocab(), self.chat.tokenizer.get_vocab()):
            raise UserError(problem)
        end = student.tokenizer.eos_token_id
        self.end: int = min(stops) if end is None else end
        self.other_ends = [token for token in self.chat.stop_tokens if token not in stops]
        if self.other_ends:
            own, *others = student.tokenizer.convert_ids_to_tokens([self.end, *self.other_ends])
            say(f"The teacher's {' and '.join(others)} will count as the student's {own}.")

    def score(self, episodes: list[Episode]) -> None:
        """Give each episode the teacher's log-probabilities of its sampled tokens."""
        if not episodes:
            return
        examples = list(map(example_of, episodes))
        readable = list(map(self._readable, examples))
        if self.parks:
            self.ranks.call("restore")
        found = self.ranks.logprobs(readable, self.temperature, {self.end: self.other_ends})
        if self.parks:
            self.ranks.call("park")
        for episode, example, logprobs in zip(episodes, examples, found, strict=True):
            response = example.tokens[example.start :]
            sampled = response if example.mask is None else response[example.mask]
            unknown = (sampled >= self.rows) | np.isin(sampled, self.other_ends)
            episode.teacher = np.where(
                unknown, np.float32(IMPOSSIBLE), logprobs
            )  # Ray's arrays are read-only.

    def _readable(self, example: Example) -> Example:
        """Fit an example to the teacher.

        It chooses its own experts, and reads its last row for a padding row that only the student has.
        """
        if (context := self.chat.context) and len(example.tokens) > context:
            raise UserError(
                f"An episode has {len(example.tokens):,} tokens, and the teacher's context holds {context:,}. "
                "Keep max_prompt_tokens plus rollout.max_tokens within that."
            )
        return replace(example, tokens=example.tokens.clip(max=self.rows - 1), routes=None)
