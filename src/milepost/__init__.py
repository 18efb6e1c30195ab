"""From a Hugging Face model, through reinforcement learning, to a score that can be trusted."""

import sys

from milepost.moved import OldPaths

sys.meta_path.insert(0, OldPaths())
