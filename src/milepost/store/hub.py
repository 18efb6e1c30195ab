"""Asking the Hugging Face hub, or the mirror in HF_ENDPOINT, in bounded time and with plain errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Literal

import httpx
from huggingface_hub import HfApi, constants, errors, get_session

from milepost.errors import UserError

RepoType = Literal["model", "dataset"]
TIMEOUT_SECONDS = 15.0
_FAULTS = (
    httpx.HTTPError,
    httpx.InvalidURL,
    errors.HFValidationError,
    errors.OfflineModeIsEnabled,
    errors.RevisionResolutionError,
    errors.LocalEntryNotFoundError,
)


def resolve_revision(repo_id: str, revision: str, repo_type: RepoType = "model") -> str:
    """Return the commit that a branch or tag names. Without a hub, the one it named when it was last asked for."""
    with explained(repo_id, repo_type):
        try:
            return HfApi().resolve_revision(repo_id, repo_type=repo_type, revision=revision).resolved
        except errors.RevisionNotFoundError:
            raise UserError(_no_revision(repo_id, f"no revision {revision!r}")) from None
        except JSONDecodeError:  # A proxy's login page.
            raise httpx.DecodingError("not the hub's answer") from None


@contextmanager
def explained(repo_id: str, repo_type: RepoType = "model") -> Iterator[None]:
    """Turn the hub's faults into advice. Their own text is never quoted, as it can hold a credential."""
    hooks = get_session().event_hooks["request"]
    if _bound not in hooks:
        hooks.append(_bound)
    try:
        yield
    except _FAULTS as error:
        raise UserError(_advice(error, repo_id, "data set" if repo_type == "dataset" else "model")) from None


def _bound(request: httpx.Request) -> None:
    """Give a request a time limit. huggingface-hub sets none, and waits for ever on a silent firewall."""
    if None in request.extensions["timeout"].values():
        request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()


def _advice(error: BaseException, repo_id: str, kind: str) -> str:
    if isinstance(error, errors.RevisionResolutionError | errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    hub = constants.ENDPOINT.rpartition("@")[2].rpartition("//")[2]
    match error:
        case errors.HFValidationError():
            return f"{repo_id} is neither a local path nor a hub id of the form owner/name."
        case errors.GatedRepoError():
            return f"The {kind} {repo_id} is gated. Ask for access on its page on the hub, then {log_in}."
        case errors.RepositoryNotFoundError():
            return f"The hub has no {kind} {repo_id}. Check the spelling. If it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return _no_revision(repo_id, "no such revision")
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if status >= 500 or status == 429:
                return f"The hub at {hub} answered HTTP {status} for the {kind} {repo_id}. Try again later."
            return (
                f"The hub at {hub} refused the {kind} {repo_id} (HTTP {status}). "
                f"Check the spelling. If it is gated or private, {log_in}."
            )
    if constants.is_offline_mode():
        return (
            f"Offline mode is on, and the cache does not hold all of the {kind} {repo_id}. "
            "Unset HF_HUB_OFFLINE, or fetch it on a machine that has a network and shares this cache."
        )
    return (
        f"Cannot reach the hub at {hub} for the {kind} {repo_id} ({type(error).__name__}). "
        "Check the network and run again, set HF_ENDPOINT to a mirror, or give a local path."
    )


def _no_revision(repo_id: str, what: str) -> str:
    return f"{repo_id} has {what}. Give a branch, a tag or a commit that its page on the hub lists."
