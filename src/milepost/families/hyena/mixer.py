"""The gated convolution, which stands where a transformer's layer has its attention."""

from itertools import groupby, pairwise
from typing import Any

import torch
from megatron.core.tensor_parallel.mappings import all_to_all_hp2sp, all_to_all_sp2hp
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import make_tp_sharded_tensor_for_checkpoint
from torch import Tensor

from milepost.families.hyena import PROJECTION_TAPS
from milepost.families.hyena.convolutions import direct
from milepost.families.hyena.filters import FILTERS, split_parameter
from milepost.trainer.layers import PackedRow


class HyenaMixer(MegatronModule):
    """query × filter(key × value). Each of the three is a projection followed by a short convolution."""

    def __init__(self, config: Any, kind: str, column: Any, row: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        hidden = config.hidden_size
        both = {"config": config, "is_expert": False, "tp_group": self.tp_group}
        self.linear_qkv = column(
            hidden,
            3 * hidden,
            init_method=config.init_method,
            gather_output=False,
            bias=False,
            skip_bias_add=False,
            tp_comm_buffer_name="qkv",
            **both,
        )
        self.convolution = split_parameter(config, 3 * hidden, 1, PROJECTION_TAPS)
        self.filter: Any = FILTERS[kind](config, pg_collection)
        self.linear_proj = row(
            hidden,
            hidden,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            bias=True,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **both,
        )

    def forward(self, hidden: Tensor, packed_seq_params: PackedRow, **_: Any) -> tuple[Tensor, Tensor]:
        """Turn [row, 1, hidden] into the same, and return that with the bias that is still to be added."""
        batch = packed_seq_params.batch
        assert batch is not None
        row, _ = self.linear_qkv(hidden)
        if self.cp_group.size() > 1:  # From all channels of some tokens, to some channels of all tokens.
            row = batch.in_order(all_to_all_sp2hp(row, group=self.cp_group))
        # Neighbours of one length are convolved together, and no sequence reads another.
        lengths = [end - begin for begin, end in pairwise(batch.boundaries)]
        runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        parts = row.flatten(1).split([count * length for count, length in runs])
        row = torch.cat([self._mix(part.unflatten(0, run)) for part, run in zip(parts, runs, strict=True)])
        if self.cp_group.size() > 1:
            row = all_to_all_hp2sp(batch.by_rank(row), group=self.cp_group)
        return self.linear_proj(row.view(len(row), 1, -1))

    def _mix(self, projected: Tensor) -> Tensor:
        """Turn [sequences, length, 3 × channels] into [sequences × length, channels]."""
        taps = self.convolution.chunk(self.cp_group.size())[self.cp_group.rank()]
        query, key, value = direct(projected.mT, taps).unflatten(1, (-1, 3)).unbind(2)
        return (query * self.filter(key * value)).mT.flatten(0, 1).contiguous()

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        key = f"{prefix}convolution"
        split = make_tp_sharded_tensor_for_checkpoint(
            self.convolution,
            key,
            prepend_offsets=sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | {key: split}
