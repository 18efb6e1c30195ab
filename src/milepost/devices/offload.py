"""Giving a device's memory to the other side for a while."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Offloaded:
    """Tensors whose memory is freed. They, and every view of them, are valid again after `restore`."""

    def __init__(self, tensors: Iterable[Tensor], *, keep_values: bool) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.offloaded = []
        for storage in storages.values():
            values = torch.UntypedStorage(storage.nbytes()).copy_(storage) if keep_values else None
            self.offloaded.append((storage, storage.nbytes(), values))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Give the tensors their memory back. Values that were not kept are undefined."""
        while self.offloaded:
            storage, size, values = self.offloaded.pop()
            storage.resize_(size)
            if values is not None:
                storage.copy_(values)
