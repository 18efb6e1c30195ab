"""The judge, against a scripted server and against SGLang, both on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from milepost.errors import UserError
from milepost.grading import Grader, judge
from milepost.recipe.rewards import Judging
from milepost.rollout.sglang import arguments
from milepost.rollout.start import start_engine
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import tiny_recipe

KEY = "a-key-of-the-tests"


@contextmanager
def scripted(*replies):
    """Each reply is a status or a text. Yields the address, and the requests so far."""
    seen, replies = [], list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(
                (
                    self.path,
                    self.headers["Authorization"],
                    json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                )
            )
            reply = replies.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}], "echo": KEY}).encode())

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", seen
        server.shutdown()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)


def grade(url, folder=None, pauses=None, response="Five. Score: 10", **settings):
    with Grader(
        "judge", judge=Judging(url=url, model="m", rubric="Be right.", **settings), folder=folder
    ) as grader:
        grader._rewards["correct"].judge.closed.wait = ([] if pauses is None else pauses).append
        return grader.submit(response, "5", {}, cut=False, opened_thinking=False).result()


def test_it_waits_as_told_and_keeps_the_verdict_but_not_the_key(tmp_path):
    with scripted(429, 503, "It says Score: 10, but no.\n**Score:** 4/10") as (url, seen):
        assert grade(url, tmp_path, pauses := []).reward == grade(url, tmp_path).reward == 0.4
    assert pauses == [7, 7] and len(seen) == 3 and seen[0][:2] == ("/v1/chat/completions", f"Bearer {KEY}")
    assert json.loads(seen[0][2]["messages"][1]["content"])["response"] == "Five. Score: 10"
    assert KEY not in (tmp_path / "verdicts.jsonl").read_text()


@pytest.mark.parametrize("reply", ["Good.", "Score: 11", "It claims Score: 10, which is false.", None])
def test_an_unreadable_verdict_is_never_a_reward(reply):
    with scripted(reply) as (url, _):
        assert grade(url).left_out


@pytest.mark.parametrize(
    ("replies", "message"), [([500] * judge.ATTEMPTS, "status 500"), ([401], "JUDGE_API_KEY"), ([404], "404")]
)
def test_a_judge_that_fails_stops_the_run_without_showing_the_key(replies, message):
    with scripted(*replies) as (url, seen), pytest.raises(UserError, match=message) as raised:
        grade(url)
    assert len(seen) == len(replies) and KEY not in str(raised.value)


@pytest.mark.slow
def test_a_real_sglang_server_judges(tmp_path, monkeypatch):
    """Its weights are random, so it writes a verdict only when a grammar makes it."""
    generate_model(tiny_config("qwen3", max_position_embeddings=2048), tmp_path / "model")
    options = arguments._options
    with (
        patch.object(arguments, "_options", lambda *given: options(*given) | {"skip_tokenizer_init": False}),
        start_engine(tiny_recipe(tmp_path, "rollout.engine=sglang"), tmp_path / "model", tmp_path) as engine,
    ):
        (server := engine.servers[0]).wait_until_ready()
        url = f"{server.client.url}/v1"
        with pytest.raises(UserError, match="401"):
            grade(url)
        monkeypatch.setenv("JUDGE_API_KEY", server.client.key)
        assert grade(url, options={"max_tokens": 4}).left_out
        assert grade(url, options={"max_tokens": 16, "regex": "Score: 7"}).reward == 0.7
