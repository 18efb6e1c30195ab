"""Tools and environments that stand for a researcher's own."""

import asyncio
import random
import time
import zlib

from milepost.environments import Reply, ToolCall


def repeat(text: str, times: int = 2) -> str:
    """Say a text again and again.

    Args:
        text: What to say.
        times: How often.
    """
    return text * times


def broken(json: str) -> str:
    """Fail."""
    raise KeyError(json)


def slow() -> str:
    """Take a while."""
    time.sleep(1)


async def endless() -> str:
    """Never end."""
    await asyncio.Event().wait()


def untyped(city):
    """Have no type."""


def fickle(text: str) -> str:
    """Answer alike, after a delay that is never the same."""
    time.sleep(random.SystemRandom().random() / 20)
    return str(zlib.crc32(text.encode()))[: 1 + len(text) % 7]


async def three_turns(problem, chat):
    """A random model calls nothing, so its first reply is handed to a tool for it."""
    first = await chat.reply()
    await chat.use_tools(Reply("", [ToolCall("fickle", {"text": first.text})], False))
    second = await chat.reply()
    chat.add({"role": "user", "content": "Sure?"})
    third = await chat.reply()
    return {
        "correct": len(third.text) % 2,
        "noise": zlib.crc32((first.text + second.text).encode()) % 100 / 100,
    }


async def sure(problem, chat):
    await chat.reply()
    chat.add({"role": "user", "content": "Are you sure?"})
    return float(problem.label in (await chat.reply()).text)


async def faulty(problem, chat):
    await chat.reply()
    return problem.row["missing"]


async def forgetful(problem, chat):
    await chat.reply()


async def insatiable(problem, chat):
    chat.add({"role": "user", "content": "Begin."})
    while True:
        try:
            await chat.reply()
        except Exception:
            return 1.0
        chat.add({"role": "user", "content": "More."})
