"""Log-probabilities as one array. vLLM would write 140 bytes of JSON for each, a gigabyte in a step of the 235B."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.types import ASGIApp
from vllm.entrypoints.scale_out.token_in_token_out import serving


async def _render(tokens: Sequence[int], container: Any, *_: Any) -> list[bytes] | None:
    """Render the log-probabilities as an array. With None, vLLM writes its own form, which the client reads too."""
    rows = container.rows()
    if rows is None or not tokens or not np.array_equal(rows[0][:, 0], tokens):
        return None
    return [b'{"float32":"', base64.b64encode(rows[1][:, 0].astype("<f4").tobytes()), b'"}']


class Packed:
    """Named as middleware, so that each of vLLM's API processes makes the change. It adds no layer."""

    def __new__(cls, app: ASGIApp) -> Any:
        serving.render_tokens_logprobs = _render
        return app
