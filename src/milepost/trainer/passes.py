"""Forward and backward passes over a batch, through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor

from milepost.recipe import Training
from milepost.trainer import replay
from milepost.trainer.batch import Example
from milepost.trainer.layers import PackedRow
from milepost.trainer.logprobs import score_tokens
from milepost.trainer.microbatch import MicroBatch, lay_out
from milepost.trainer.model import Model
from milepost.trainer.packing import Packing
from milepost.trainer.shards import BatchShard, Position, shard_batch

type Head = Callable[[Tensor, Tensor, Example], dict[str, Tensor]]
"""From an example's log-probabilities and entropies to named results. "loss" is differentiated."""


class Passes:
    def __init__(self, model: Model, recipe: Training) -> None:
        self.model, self.groups, self.config = model, model.groups, model.config
        self.chunk = recipe.train.logprob_chunk
        parallel, train = recipe.parallel, recipe.train
        self.packing = Packing(
            budget=recipe.train.tokens_per_device * parallel.cp,
            ranks=self.groups.dp.size(),
            multiple=parallel.pp if parallel.vp > 1 else 1,
            align=2 * parallel.cp if parallel.cp > 1 else 1,
            share=parallel.cp == 1
            and not (
                model.transformer_engine or model.architecture.recurrent or self.config.multi_latent_attention
            )
            and not model.router_losses.on  # They count a context once for each of its examples.
            and self.config.position_embedding_type == "rope",
        )
        self.replays = {
            chunk: replay.attach(bare) for chunk, bare in zip(model.chunks, model.bare, strict=True)
        }
        routed = tuple(layer for routers in self.replays.values() for layer in routers)
        self.position = Position(
            forward=replace(self.packing, size=train.logprob_micro_batch or train.micro_batch),
            backward=replace(self.packing, size=train.micro_batch),
            dp_rank=self.groups.dp.rank(),
            # A context is shared only if every layer routes it alike, and all stages must agree on that.
            layers=None if self.packing.share else routed,
        )
        self.columns = {layer: layer if self.packing.share else routed.index(layer) for layer in routed}
        """Where each of this rank's routers finds its experts in an example's routes."""
        self.current: MicroBatch | None = None
        self.factor = 1
        if self.packing.share:
            for bare in model.bare:
                bare.rotary_pos_emb.register_forward_hook(self._rotate_by_position)

    def run(
        self, examples: Sequence[Example] | BatchShard, head: Head, *, temperature: float, backward: bool
    ) -> dict[int, dict[str, Tensor]]:
        """Run this rank's shard of a batch. The last stage returns the head's results, by place in the batch."""
        if isinstance(examples, BatchShard):
            shard = examples
        else:
            [(_, shard)] = shard_batch(examples, [self.position], backward=backward)
        replay.check_recorded(shard.examples, self.columns)
        count = len(shard.micro_batches)
        self.model.router_losses.tokens = shard.tokens
        for chunk in self.model.chunks:
            chunk.train(backward)
        # Where Megatron averages gradients over micro-batches and ranks, this makes them a sum again.
        self.factor = 1 if self.config.calculate_per_token_loss else count * self.groups.dp_cp.size()
        with torch.set_grad_enabled(backward):
            results = get_forward_backward_func()(
                forward_step_func=partial(self._forward, shard.examples, head, temperature),
                data_iterator=[self._lay_out(shard) for _ in self.model.chunks],
                model=self.model.chunks,
                num_microbatches=count,
                seq_length=len(next(self._lay_out(shard)).tokens) * self.groups.cp.size(),
                micro_batch_size=1,
                forward_only=not backward,
            )
        return {shard.indices[place]: result for batch in results for place, result in batch.items()}

    def _lay_out(self, shard: BatchShard) -> Iterator[MicroBatch]:
        """Put each micro-batch on the device when its turn comes."""
        longest = max(sum(bundle.tokens for bundle in bundles) for bundles in shard.micro_batches)
        for bundles in shard.micro_batches:
            yield lay_out(
                bundles,
                shard.examples,
                tp=self.groups.tp.size(),
                cp=self.groups.cp.size(),
                cp_rank=self.groups.cp.rank(),
                device=self.model.device,
                at_least=1 if self.config.variable_seq_lengths else max(1, longest),
                share=self.packing.share,
                fp8=bool(self.config.fp8),
            )

    def _forward(
        self,
        examples: Sequence[Example],
        head: Head,
        temperature: float,
        batches: Iterator[MicroBatch],
        chunk: Any,
    ) -> tuple[Tensor, Callable[[Tensor], Any]]:
        self.current = batch = next(batches)
        self._queue_routes(batch, chunk)
        output = chunk(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            attention_mask=None,
            packed_seq_params=self._describe(batch),
            padding_mask=self._padding(batch, chunk),
            output_processor=partial(self._score, chunk, batch, temperature),
        )
        return output, partial(self._finish, batch, examples, head)

    def _padding(self, batch: MicroBatch, chunk: Any) -> Tensor | None:
        if not self.model.router_losses.on:
            return None
        # Megatron's GPT model splits the mask for sequence parallelism, but only on its first stage.
        bare = unwrap_model(chunk)
        if self.config.sequence_parallel and not (isinstance(bare, GPTModel) and bare.pre_process):
            return batch.padding.chunk(self.groups.tp.size())[self.groups.tp.rank()][None]
        return batch.padding[None]

    def _describe(self, batch: MicroBatch) -> PackedRow:
        edges = [0, len(batch.tokens)] if self.packing.share else batch.boundaries
        longest = max(piece.end for piece in batch.pieces)
        boundaries = torch.tensor(edges, dtype=torch.int32, device=self.model.device)
        return PackedRow(
            qkv_format="thd",
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            batch=batch,
        )

    def _rotate_by_position(self, module: Any, inputs: Any, angles: Tensor) -> Tensor:
        """Rotate by the batch's positions. Megatron's begin at each boundary, but a branch goes on from its context."""
        assert self.current is not None
        return angles[self.current.positions]

    def _queue_routes(self, batch: MicroBatch, chunk: Any) -> None:
        if batch.routes is None:
            return
        routes = batch.routes
        if self.config.sequence_parallel:
            routes = routes.chunk(self.groups.tp.size())[self.groups.tp.rank()]
        recomputed = chunk.training and (
            self.config.recompute_granularity == "full"
            or (self.config.recompute_granularity == "selective" and "moe" in self.config.recompute_modules)
        )
        for layer, router in self.replays[chunk].items():
            router.next, router.recomputed = routes[:, self.columns[layer]].long(), recomputed

    def _score(
        self, chunk: Any, batch: MicroBatch, temperature: float, **stage: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the last stage's output, in place of logits."""
        hidden, tp = stage["hidden_states"], self.groups.tp
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=tp)
        weight = (
            stage["output_weight"] if stage["output_weight"] is not None else stage["output_layer"].weight
        )
        if chunk.ddp_config.overlap_param_gather:  # The output layer would wait for it, and is never called.
            chunk._make_forward_pre_hook()(stage["output_layer"])
        return score_tokens(
            hidden[batch.rows, 0],
            weight,
            batch.targets,
            vocab=self.config.vocab_size,
            temperature=temperature,
            chunk=self.chunk,
            group=tp,
            # To overlap its reduction, Megatron must be handed each gradient by autograd.
            main_grad=None if chunk.ddp_config.overlap_grad_reduce else getattr(weight, "main_grad", None),
        )

    def _finish(
        self, batch: MicroBatch, examples: Sequence[Example], head: Head, scores: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, dict[int, dict[str, Tensor]]]:
        sizes = [examples[index].scored for index in batch.members]
        logprobs, entropies = (self._whole(part, batch.slots, sum(sizes)).split(sizes) for part in scores)
        # Even a micro-batch of padding alone must run backward: other ranks wait in its collectives.
        loss, results = scores[0].sum() * 0, {}
        for position, index in enumerate(batch.members):
            result = head(logprobs[position], entropies[position], examples[index])
            loss = loss + result.get("loss", 0)
            results[index] = {name: value.detach() for name, value in result.items()}
        return loss * self.factor, torch.zeros((), dtype=torch.int, device=loss.device), results

    def _whole(self, part: Tensor, slots: Tensor, size: int) -> Tensor:
        """Give every context-parallel rank whole examples, of which it differentiates only its own positions."""
        whole = part.new_zeros(size).index_copy(0, slots, part)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(whole, group=self.groups.cp)
