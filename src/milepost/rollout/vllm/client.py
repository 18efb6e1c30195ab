"""vLLM's HTTP protocol."""

import base64
import io
import re
from typing import Any

import numpy as np

from milepost.errors import GuardError, MilepostError, UserError
from milepost.recipe.rollout import VLLM_MIN_TEMPERATURE
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.http import Endpoint, EngineGone

_MISSING = -9999.0
"""What vLLM reports for a log-probability that it does not have."""
_INCOMPLETE = "direct reload: the update did not load"
"""How vLLM's error begins when an update leaves out the whole of a parameter. Some names follow, in quotes."""


class Client(Endpoint):
    name = "vLLM"
    ready_route = "/health"

    def post(self, route: str, headers: dict[str, str] | None = None, /, **body: Any) -> Any:
        """Post, and stop the run if vLLM refuses an incomplete update. It gives that the status of a crash."""
        try:
            return super().post(route, headers, **body)
        except EngineGone as error:
            if missed := re.findall(r"'([\w.]+)'", str(error).partition(_INCOMPLETE)[2]):
                raise GuardError(f"A weight update does not reach vLLM's {', '.join(missed[:4])}.") from None
            raise

    async def complete(
        self,
        request: Request,
        sampling: Sampling,
        raw: bool,
        version: str | None,
        dp_rank: int | None,
        or_later: bool = False,
    ) -> Completion:
        """Sample a response. `raw` says which log-probabilities the server gives; if not ours, they become NaN."""
        if 0 < sampling.temperature < VLLM_MIN_TEMPERATURE:
            raise UserError(
                f"vLLM would raise a temperature of {sampling.temperature:g} to {VLLM_MIN_TEMPERATURE}. "
                "Set temperature to that, or to 0."
            )
        truncated = sampling.top_p < 1 or sampling.top_k is not None
        exact = sampling.temperature == 1 if raw else sampling.temperature > 0 and not truncated
        body = {
            "token_ids": request.prompt,
            "sampling_params": {
                "max_tokens": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or 0,
                "stop_token_ids": sampling.stop_tokens,
                "ignore_eos": True,  # Or vLLM adds stop tokens of its own.
                "seed": request.seed,
                "logprobs": 0 if exact else None,
            },
            "cache_salt": version,  # A prefix that older weights computed cannot be found.
        }
        headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
        [choice] = (await self.ask("/inference/v1/generate", headers, **body))["choices"]
        if choice["finish_reason"] not in ("stop", "length") or not (tokens := choice["token_ids"]):
            raise EngineGone(f"vLLM gave up a request: {choice['finish_reason']}")
        versions = self._versions(choice["weight_versions"] or [], version, or_later)
        cut = tokens[-1] not in sampling.stop_tokens
        if cut and len(tokens) < sampling.max_tokens:
            raise MilepostError(
                f"vLLM cut a response at {len(tokens)} of {sampling.max_tokens} tokens, as its context is too "
                "small. Raise max_model_len in rollout.options."
            )
        logprobs = (
            _logprobs(choice["logprobs"], tokens) if exact else np.full(len(tokens), np.nan, np.float32)
        )
        routes = (
            _routes(choice["routed_experts"], len(request.prompt) + len(tokens) - 1)
            if sampling.routes
            else None
        )
        return Completion(tokens, logprobs, cut, routes, versions)


def _logprobs(given: dict[str, Any], tokens: list[int]) -> np.ndarray:
    """Read the array that `inside/milepost_logprobs.py` writes, or else vLLM's own entries."""
    if "float32" in given:
        logprobs, matched = np.frombuffer(base64.b64decode(given["float32"]), "<f4"), True
    else:
        logprobs = np.array([entry["logprob"] for entry in given["content"]], dtype=np.float32)
        matched = [entry["token_id"] for entry in given["content"]] == tokens
    if not (matched and len(logprobs) == len(tokens) and (logprobs > _MISSING).all()):
        raise GuardError("vLLM's log-probabilities are not those of the tokens that it returned.")
    return logprobs


def _routes(encoded: str | None, positions: int) -> np.ndarray:
    routes = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else np.empty(0)
    if len(routes) != positions:
        raise GuardError(
            f"vLLM returned the experts of {len(routes)} positions, and {positions} were computed."
        )
    return routes.astype(np.int16)
