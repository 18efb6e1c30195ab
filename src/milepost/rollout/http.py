"""Talking to an engine that is a server."""

import asyncio
import atexit
import errno
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPConnection, HTTPException
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec

from milepost.concurrency import as_finished
from milepost.errors import GuardError, MilepostError

_JSON = "application/json"
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class EngineGone(MilepostError):
    """The server did not answer, or gave up a request. Another attempt may succeed."""


@dataclass(frozen=True)
class Endpoint:
    name: ClassVar[str]
    ready_route: ClassVar[str]

    url: str
    key: str = field(repr=False)

    def post(self, route: str, headers: dict[str, str] | None = None, /, **body: Any) -> Any:
        try:
            with self._connect(30) as connection:
                connection.sock.settimeout(None)
                connection.request("POST", route, msgspec.json.encode(body), self._headers(headers))
                content = (reply := connection.getresponse()).read()
        except (OSError, HTTPException) as error:
            raise self._gone(route, error) from None
        return self._read(route, reply.status, reply.getheader("Content-Type"), content)

    async def ask(self, route: str, headers: dict[str, str] | None = None, /, **body: Any) -> Any:
        """Post from the event loop."""
        import aiohttp

        options: dict[str, Any] = {"data": msgspec.json.encode(body), "headers": self._headers(headers)}
        try:
            async with _session(asyncio.get_running_loop()).post(
                self.url + route, allow_redirects=False, **options
            ) as reply:
                return self._read(route, reply.status, reply.content_type, await reply.read())
        except (OSError, aiohttp.ClientError) as error:
            raise self._gone(route, error) from None

    def generate(self, *arguments: Any) -> Any:
        """Call the subclass's `complete`, and wait for it."""
        [(_, completion)] = as_finished(lambda: [self.complete(*arguments)])  # type: ignore[attr-defined]
        return completion

    def answers(self) -> bool:
        try:
            with self._connect(10) as connection:
                connection.request("GET", self.ready_route)
                return connection.getresponse().status < 300
        except (OSError, HTTPException) as error:
            self._raise_if_ours(error)
            return False

    def _versions(
        self, spans: list[dict[str, Any]], sent: str | None, or_later: bool
    ) -> tuple[tuple[int, int], ...]:
        """Return a reply's runs of tokens. All must come from the weights that were `sent`, or later ones."""
        if sent is None:
            return ()
        used = [span["version"] for span in spans]
        if not used or not all(
            each == sent or (or_later and each.isdecimal() and int(each) > int(sent)) for each in used
        ):
            raise GuardError(
                f"{self.name} sampled with weights {', '.join(used) or 'unnamed'}, and {sent} were sent."
            )
        return tuple((int(span["version"]), span["end"] - span["start"]) for span in spans)

    def _headers(self, further: dict[str, str] | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}", "Content-Type": _JSON, **(further or {})}

    def _read(self, route: str, status: int, kind: str | None, content: bytes) -> Any:
        if status >= 400:
            error = EngineGone if status >= 500 else MilepostError
            raise error(
                f"{self.name} answered {route} with {status}: {content[:500].decode(errors='replace')}"
            )
        return msgspec.json.decode(content) if kind == _JSON else None

    def _gone(self, route: str, error: Exception) -> EngineGone:
        """Describe a failed request without its error's `repr`, which can hold the headers, and so the key."""
        self._raise_if_ours(error)
        return EngineGone(
            f"{self.name} at {self.url} did not answer {route}: {type(error).__name__}: {error}"
        )

    def _raise_if_ours(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in _OUR_LIMITS:
            raise MilepostError(
                f"This process cannot open another connection to {self.name}: {error.strerror}. The engine is "
                "not at fault. Check this node's memory, and its limit on open files (`ulimit -Hn`)."
            ) from None

    def _connect(self, seconds: float) -> closing[HTTPConnection]:
        """Open a connection. Unlike the larger clients, this one asks no proxy, and reads a reply in one piece."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=seconds)
        connection.connect()
        return closing(connection)


@cache
def _session(loop: asyncio.AbstractEventLoop) -> Any:
    """Return the client for all requests. It keeps no connection, as a server may close one just as it is reused."""
    import aiohttp

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=1 << 22,
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    atexit.register(session.detach)  # Or aiohttp warns of it.
    return session
