"""Linear layers for decoding on a CPU, where a product has few rows and most of its time goes to the weight."""

from typing import Any

import torch
from torch import Tensor

from milepost.devices.products import by_onednn, product_dtype

_ROWS = 32
"""The batch for which oneDNN chooses a layout. Any other can use it."""


class PackedLinear(torch.nn.Module):
    """Keeps its weight in the layout of oneDNN's kernel. torch's own product rearranges it at every call.

    To a `Loader` it is the weight itself.
    """

    def __init__(self, plain: torch.nn.Linear, *, tied: bool) -> None:
        super().__init__()
        self.shape, self.dtype, self.device = plain.weight.shape, plain.weight.dtype, plain.weight.device
        self.inner = product_dtype(self.dtype)
        self.bias = plain.bias
        self.source = plain.weight.data if tied else None
        """The embedding that it is a copy of."""
        self.packed = self._pack(plain.weight.data)

    @property
    def weight(self) -> Tensor:
        return self.packed.to_dense().to(self.dtype)

    def copy_(self, weight: Tensor) -> None:
        """Take a new weight in place. A new tensor for each update would leave the heap full of holes."""
        self.packed.copy_(self._pack(weight))

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.inner)
        return by_onednn(hidden.to(self.inner), self.packed, bias).to(self.dtype)

    def _pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).to(self.inner), _ROWS)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)


def pack_linears(model: Any) -> None:
    embedding = model.get_input_embeddings().weight
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        plain = model.get_submodule(name)
        model.set_submodule(name, PackedLinear(plain, tied=plain.weight is embedding))
