"""Episodes, and what plays them: a single turn, the tool loop, or a user's own environment."""

from milepost.environments.conversation import Conversation, Reply
from milepost.environments.episode import Episode
from milepost.tools.parsers import ToolCall

__all__ = ["Conversation", "Episode", "Reply", "ToolCall"]
