"""Talking to an engine that is a server."""

import errno
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec

from milepost.errors import MilepostError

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
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": _JSON, **(headers or {})}
        try:
            with self._connect(30) as connection:
                connection.sock.settimeout(None)
                connection.request("POST", route, msgspec.json.encode(body), headers)
                content = (reply := connection.getresponse()).read()
        except (OSError, HTTPException) as error:
            self._raise_if_ours(error)
            raise EngineGone(f"{self.name} at {self.url} did not answer {route}: {error!r}") from None
        if reply.status >= 400:
            kind = EngineGone if reply.status >= 500 else MilepostError
            raise kind(
                f"{self.name} answered {route} with {reply.status}: {content[:500].decode(errors='replace')}"
            )
        return msgspec.json.decode(content) if reply.getheader("Content-Type") == _JSON else None

    def answers(self) -> bool:
        try:
            with self._connect(10) as connection:
                connection.request("GET", self.ready_route)
                return connection.getresponse().status < 300
        except (OSError, HTTPException) as error:
            self._raise_if_ours(error)
            return False

    def _raise_if_ours(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in _OUR_LIMITS:
            raise MilepostError(
                f"This process cannot open another connection to {self.name}: {error.strerror}. The engine is "
                "not at fault. Check this node's memory, and its limit on open files (`ulimit -Hn`)."
            ) from None

    def _connect(self, seconds: float) -> closing[HTTPConnection]:
        """Unlike the larger clients, this one asks no proxy, and reads a reply in one piece."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=seconds)
        connection.connect()
        return closing(connection)
