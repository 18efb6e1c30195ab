"""How a fleet treats its servers. They are stand-ins that note what they are told, as the logic is ours."""

import asyncio
import errno
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from milepost.cluster.placement import Placement
from milepost.errors import MilepostError
from milepost.recipe import load_recipe
from milepost.rollout import served
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.http import EngineGone
from milepost.rollout.processes import Processes, explain_exit
from milepost.rollout.sglang.client import Client
from milepost.rollout.sglang.engine import Server

SAMPLE = Completion([2], None, True)


class Scripted:
    """A server and its client in one."""

    name, log = "engine", Path("log")

    def __init__(self, nodes, *_):
        self.client, self.events, self.alive = self, nodes.events, True
        self.events.append("start")

    def wait_until_ready(self): ...

    def stop(self): ...

    def running(self):
        return self.alive

    answers = running


def noting(event):
    return lambda fleet, *_: fleet.nodes.events.append(event)


class Fleet(served.ServedFleet):
    server_kind, failures = Scripted, 0
    _release, _resume_weights, _resume_cache = map(noting, ("sleep", "weights back", "cache back"))
    _begin_update = _end_update = _randomize_weights = _sender = lambda *_: None

    def _concurrent_requests(self):
        return 512

    def _checksums(self, client):
        return set()

    async def _generate(self, client, *_):
        self.failures -= 1
        if self.failures >= 0 or not client.alive:
            raise EngineGone("no answer")
        return SAMPLE


@pytest.fixture
def fleet(monkeypatch):
    """One colocated engine, connected."""
    monkeypatch.setattr(served, "PAUSE_SECONDS", 0)
    recipe, events = load_recipe("qwen3_30b"), []
    fleet = Fleet(SimpleNamespace(events=events), Placement.of_training(recipe), recipe, Path(), Path())
    trainer = SimpleNamespace(
        send_weights=lambda _: events.append("send") or [], make_room=lambda: events.append("trainer leaves")
    )
    fleet.connect(trainer, None, stale=False)
    return fleet


def events_while_sampling(fleet):
    fleet.nodes.events.clear()
    assert list(fleet.generate([Request((1,), 0)], Sampling(1, ()))) == [(0, SAMPLE)]
    return fleet.nodes.events


RESTART = ["trainer leaves", "start", "sleep", "weights back", "send", "cache back"]


def test_the_first_weights_arrive_while_the_cache_is_away(fleet):
    assert fleet.nodes.events == ["start", "sleep", "weights back", "send", "send", "cache back"]


def test_so_do_those_of_an_engine_that_was_restarted(fleet):
    fleet.servers[0].alive = False
    assert events_while_sampling(fleet) == RESTART


def test_an_engine_that_still_answers_is_asked_again_before_it_is_restarted(fleet):
    fleet.failures = served.RETRIES
    assert events_while_sampling(fleet) == []
    fleet.failures = served.RETRIES + 1
    assert events_while_sampling(fleet) == RESTART


def test_a_driver_that_is_out_of_descriptors_does_not_blame_the_engine():
    client = Client("http://127.0.0.1:1", "key")
    with patch.object(socket, "socket", side_effect=OSError(errno.EMFILE, "Too many open files")):
        for call in (client.answers, lambda: client.post("/generate")):
            with pytest.raises(MilepostError, match="The engine is not at fault") as raised:
                call()
            assert not isinstance(raised.value, EngineGone)


def test_thousands_of_requests_wait_on_no_thread_and_within_the_descriptors(fleet):
    flying, seen = set(), []

    async def answer(client, request, *_):
        flying.add(request)
        await asyncio.sleep(0)
        seen.append((len(flying), threading.active_count()))
        flying.remove(request)
        return SAMPLE

    fleet._generate, threads = answer, threading.active_count()
    assert len(list(fleet.generate([Request((1,), seed) for seed in range(3000)], Sampling(1, ())))) == 3000
    assert max(count for count, _ in seen) == min(512, fleet.open_files - 256)
    assert max(count for _, count in seen) <= threads + 1


class Ready(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def test_an_engine_that_is_ready_has_started_however_long_the_trainer_took():
    with HTTPServer(("127.0.0.1", 0), Ready) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        server = Server.__new__(Server)
        server.client, server.log = Client(f"http://127.0.0.1:{listener.server_port}", "key"), Path("log")
        server.ready, server.deadline, server.running = False, 0, lambda: True
        Processes.wait_until_ready(server)
    assert server.ready


@pytest.mark.parametrize(
    "worker",
    [
        "(Worker pid=7) ERROR [x.py:1]     raise ValueError(\n(Worker pid=7) ERROR [x.py:1] ValueError: no room",
        "[01-01 TP0] Scheduler hit an exception: Traceback:\n    raise ValueError(\nValueError: no room",
    ],
    ids=["vLLM", "SGLang"],
)
def test_a_failed_start_is_explained_by_the_workers_error(worker):
    output = f"ModuleNotFoundError: harmless\n{worker}\n" + "RuntimeError: See root cause above\n" * 20
    assert "Its first error was ValueError: no room." in str(explain_exit("vLLM", output, Path("log")))
