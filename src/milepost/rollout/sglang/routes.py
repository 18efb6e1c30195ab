"""Lets SGLang return the experts that Nemotron-H's tokens went to, on any device."""

import functools
from typing import Any


def install() -> None:
    """Tell each router its layer. Otherwise each would record its choices over every layer's."""
    from sglang.srt.models.nemotron_h import NemotronHMoE

    build = NemotronHMoE.__init__

    @functools.wraps(build)
    def build_and_number(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self.topk.layer_id = self.experts.layer_id

    NemotronHMoE.__init__ = build_and_number
