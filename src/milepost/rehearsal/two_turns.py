"""The environment of a rehearsal. A random model calls no tool, and so would never have a second turn."""

from milepost.data import Problem
from milepost.environments import Conversation, Reply, ToolCall


async def play(problem: Problem, chat: Conversation) -> float:
    reply = await chat.reply()
    await chat.use_tools(
        Reply(reply.text, [ToolCall("calculator", {"expression": "2 + 3"})], truncated=False)
    )
    if chat.can_reply:
        await chat.reply()
    return await chat.grade()
