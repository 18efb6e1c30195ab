"""The pretraining job: batches from a corpus, and the loss on its held-out splits."""

from contextlib import ExitStack

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.loop.loop import Start
from milepost.pretrain.batches import Batches
from milepost.pretrain.next_token import NextTokenJob
from milepost.recipe import Pretraining
from milepost.store import RunFolder
from milepost.trainer.group import TrainerGroup


class PretrainingJob(NextTokenJob):
    def __init__(
        self, recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, stack: ExitStack
    ) -> None:
        trainer = TrainerGroup(nodes, Placement.of_training(recipe), recipe)
        stack.callback((batches := Batches(recipe, folder, start.hf, start.tokenized)).close)
        super().__init__(recipe, trainer, batches)
        self.load(folder, start)
