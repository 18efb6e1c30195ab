"""Tools and environments in the many ways that people write them."""

from __future__ import annotations

import asyncio
import enum
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from milepost.errors import UserError

SECRET: ContextVar[str] = ContextVar("secret", default="of no episode")


class Floor(enum.Enum):
    first = "1"
    roof = "roof"


class Place(BaseModel):
    title: str
    inside: Place | None = None


def book(
    floor: Floor,
    place: Place,
    guests: list[int],
    code: str | None = None,
    beds: Literal[1, 2] = 1,
    view: Floor | None = None,
    nights: int = Field(3, description="How long to stay."),
) -> dict:
    """Book a room."""
    return {"floor": floor, "place": place, "guests": np.array(guests), "code": code, "nights": nights}


def _look(word: str, table) -> str:
    """Look a word up."""
    return next(each for each in table if each == word)


look = partial(cache(_look), table=("a", "b"))


def peek() -> str:
    """Tell the secret."""
    return SECRET.get()


def misplaced() -> str:
    """Break a rule of the run's copy."""
    raise UserError("my.py lists a folder.")


async def game(problem, chat):
    SECRET.set(problem.label)
    await chat.use_tools(await chat.reply())
    return 0


async def patient(problem, chat):
    await asyncio.gather(asyncio.wait_for(chat.reply(), 60), asyncio.sleep(0))
    return 1


async def impatient(problem, chat):
    await chat.reply()
    chat.add({"role": "user", "content": "More."})
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            await chat.reply()
    return 1


async def interrupting(problem, chat):
    async def interrupt():
        chat.add({"role": "user", "content": "Wait."})

    await asyncio.gather(chat.reply(), interrupt())
    return 1


async def quitting(problem, chat):
    sys.exit()


async def instructing(problem, chat):
    await chat.reply()
    chat.add({"role": "system", "content": "Be brief."})
    await chat.reply()
    return 1
