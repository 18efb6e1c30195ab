"""The SFT job: the next token's loss on the assistant's part of each chat."""

from contextlib import ExitStack

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.loop.loop import Start
from milepost.pretrain.next_token import NextTokenJob
from milepost.recipe import Sft
from milepost.sft.batches import ChatBatches
from milepost.store import RunFolder
from milepost.trainer.batch import Example
from milepost.trainer.group import TrainerGroup


class SftJob(NextTokenJob):
    def __init__(self, recipe: Sft, folder: RunFolder, start: Start, nodes: Nodes, stack: ExitStack) -> None:
        trainer = TrainerGroup(nodes, Placement.of_training(recipe), recipe)
        super().__init__(recipe, trainer, ChatBatches(recipe, folder, stack))
        self.load(folder, start, recipe.prompt.template_file)

    def learn(self, batch: list[Example]) -> dict[str, float]:
        return super().learn(batch) | {"trained_tokens": sum(example.scored for example in batch)}
