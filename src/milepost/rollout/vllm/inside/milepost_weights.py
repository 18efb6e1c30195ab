"""How a rank of vLLM takes a bucket of weights, on any kind of device."""

import base64
import math
import pickle
from dataclasses import dataclass

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

_DEVICE = 6
"""Where the device's index is among the arguments that rebuild a tensor, in torch and in torch_npu."""


@dataclass
class Update(WeightTransferUpdateInfo):
    handle: str


class Receiver(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Update

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Do nothing, as a handle needs no connection."""

    def start_weight_update(self) -> None:
        # An FP8 model's attention has scales that no checkpoint of ours holds, which vLLM marks with -1.
        # Sleeping and the proof of an update both wipe that mark.
        for name, parameter in self.model.named_parameters():
            if name.endswith((".q_scale", ".k_scale", ".v_scale", ".prob_scale")):
                parameter.data.fill_(-1.0)
        start_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        entries, (rebuild, arguments) = pickle.loads(base64.b64decode(update_info.handle))
        if self.device.type != "cpu":  # The sender sees more devices, and numbers this one otherwise.
            arguments = (*arguments[:_DEVICE], self.device.index, *arguments[_DEVICE + 1 :])
        parts = rebuild(*arguments).split([math.prod(shape) * dtype.itemsize for _, dtype, shape in entries])
        # vLLM keeps a layer's tensors until it has them all, and by then the sender has dropped the bucket.
        self.model.load_weights(
            (name, part.view(dtype).view(shape).clone())
            for (name, dtype, shape), part in zip(entries, parts, strict=True)
        )

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Do nothing, as there is nothing to close."""


class Extension:
    """Named as the workers' extension, so that each imports this module before it asks for its receiver."""


WeightTransferEngineFactory.register_engine("milepost", Receiver)
