"""SGLang's HTTP protocol."""

import base64

import numpy as np

from milepost.errors import GuardError, MilepostError
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.http import Endpoint
from milepost.rollout.http import EngineGone as EngineGone


class Client(Endpoint):
    name = "SGLang"
    ready_route = "/ready"

    async def complete(
        self,
        request: Request,
        sampling: Sampling,
        top_k_experts: int,
        version: str | None,
        dp_rank: int | None,
        or_later: bool = False,
    ) -> Completion:
        """Send one request a sample: with a seed, SGLang's `n` returns the same sample n times."""
        reply = await self.ask(
            "/generate",
            input_ids=request.prompt,
            sampling_params={
                "max_new_tokens": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": sampling.stop_tokens,
                "sampling_seed": request.seed,
            },
            routed_dp_rank=dp_rank,
            return_logprob=True,
            return_routed_experts=sampling.routes,
        )
        about, tokens = reply["meta_info"], reply["output_ids"]
        if about["finish_reason"]["type"] not in ("stop", "length"):
            raise EngineGone(f"SGLang gave up a request: {about['finish_reason']}")
        whole = {"version": about.get("weight_version"), "start": 0, "end": len(tokens)}
        versions = self._versions(about.get("weight_versions") or [whole], version, or_later)
        if [token for _, token, _ in about["output_token_logprobs"]] != tokens:
            raise GuardError("SGLang's log-probabilities are not those of the tokens that it returned.")
        cut = tokens[-1] not in sampling.stop_tokens
        if about["finish_reason"]["type"] == "length" and len(tokens) < sampling.max_tokens:
            raise MilepostError(
                f"SGLang cut a response at {len(tokens)} of {sampling.max_tokens} tokens, as its context or "
                "cache is too small. Raise context_length or max_total_tokens in rollout.options."
            )
        routes = None
        if sampling.routes:
            experts = np.frombuffer(base64.b64decode(about["routed_experts"]), dtype=np.int32)
            routes = experts.reshape(len(request.prompt) + len(tokens) - 1, -1, top_k_experts).astype(
                np.int16
            )
        logprobs = np.array([logprob for logprob, _, _ in about["output_token_logprobs"]], dtype=np.float32)
        return Completion(tokens, logprobs, cut, routes, versions)
