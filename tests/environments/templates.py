"""TRL's copies of real chat templates, each on a tokenizer of bytes that has its model's added tokens."""

import json
import os

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.workflow.project import ROOT

TRL = ROOT / ".venv" / "trl" / "trl" / "chat_templates"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_CHATML = (["<|im_end|>", "<|endoftext|>"], ["<|im_start|>"], _TAGS)
_DEEPSEEK_PAIRS = [f"tool {what} {edge}" for what in ("calls", "call", "output") for edge in ("begin", "end")]


def _deepseeks(*names):
    return ["<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>" for name in names]


# The stop tokens, the other special ones, and those that are only added.
TOKENS = {
    "qwen2_5": _CHATML,
    "qwen3": _CHATML,
    "qwen3_5_think": _CHATML,
    "nemotron_3_nano": _CHATML,
    "llama3_1": (
        ["<|eot_id|>", "<|eom_id|>"],
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        [],
    ),
    "glm4moe": (
        ["<|endoftext|>", "<|user|>", "<|observation|>"],
        ["<|assistant|>", "<|system|>", "[gMASK]"],
        _TAGS,
    ),
    "gptoss": (
        ["<|return|>"],
        ["<|call|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"],
        [],
    ),
    "deepseek": (
        _deepseeks("end of sentence"),
        [],
        _deepseeks("User", "Assistant", "tool sep", *_DEEPSEEK_PAIRS),
    ),
    "smollm2": _CHATML,
    "chatml": _CHATML,
    "qwen3_coder": _CHATML,
}
TOKENS |= {"llama3_2": TOKENS["llama3_1"], "glm4_7": TOKENS["glm4moe"]}


def write_model(folder, name):
    if name in ("chatml", "deepseek"):
        template = ROOT / "src" / "milepost" / "recipe" / "templates" / f"{name}.jinja"
    elif not (template := TRL / f"{name}.jinja").exists() and "CI" not in os.environ:
        pytest.skip("`make quick` installs the templates that this needs")
    stops, special, plain = TOKENS[name]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens([*stops, *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": stops[0],
        "chat_template": template.read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(map(tokenizer.token_to_id, stops))})
    )
    return folder
