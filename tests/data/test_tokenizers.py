"""Tokenizers and templates as real checkpoints have them."""

import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from milepost.data import Chat, Problem
from milepost.data import tokenizer as loading
from milepost.data.prepare import prepare
from milepost.errors import UserError
from milepost.recipe import Data, Prompt, load_recipe
from milepost.store import Manifest, manifest_path
from milepost.weights.generate import generate_model
from tests.data.tokenizer import END, STOP, write_tokenizer
from tests.models.tiny import tiny_config

PROBLEM = Problem("one", [{"role": "user", "content": "What is 1 + 1?"}], "2")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def shipped(name):
    return load_recipe("quickstart", [f"prompt.template_file={name}"]).prompt.model_copy(
        update={"template": {}}
    )


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "model")


def test_a_byte_level_vocabulary_under_llamas_class_keeps_its_spaces(folder):
    expected = Chat(folder, Prompt()).encode(PROBLEM)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    chat = Chat(folder, Prompt())
    assert chat.encode(PROBLEM) == expected and PROBLEM.text in chat.decode(expected)


def test_the_file_wins_where_the_class_differs_only_before_a_digit(folder):
    """SmolLM2 has this pre-tokenizer under GPT-2's class."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model = models.BPE(tokenizer.get_vocab() | {"ĊĊ": 260}, merges=[("Ċ", "Ċ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert 260 in Chat(folder, Prompt()).encode(
        Problem("one", [{"role": "user", "content": "Do:\n\n1"}], "2")
    )


def test_a_tokenizer_that_changes_text_is_refused(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "")
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(UserError, match="changes text"):
        Chat(folder, Prompt())


def test_a_token_beyond_the_embedding_is_refused_only_in_use(folder):
    edit(folder / "config.json", vocab_size=STOP + 1)
    assert Chat(folder, Prompt()).encode(PROBLEM)
    with pytest.raises(UserError, match=r"<think>, which is token 258.*258 rows"):
        Chat(folder, Prompt(template={"enable_thinking": True})).encode(PROBLEM)


def test_the_end_of_a_turn_stops_a_response_though_no_config_lists_it(folder):
    edit(folder / "tokenizer_config.json", eos_token="<|stop|>")
    assert Chat(folder, Prompt()).stop_tokens == (END, STOP)


def test_the_plain_template_suits_any_base_model(folder):
    edit(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(UserError, match="plain, chatml"):
        Chat(folder, Prompt())
    chat = Chat(folder, shipped("plain"))
    assert chat.decode(chat.encode(PROBLEM)) == "User: What is 1 + 1?\n\nAssistant:"


def test_chatml_needs_its_tokens(folder, tmp_path):
    with pytest.raises(UserError, match=r"<\|im_end\|>, which is no token"):
        Chat(folder, shipped("ChatML"))
    generate_model(tiny_config("qwen3"), tmp_path / "qwen")
    assert Chat(tmp_path / "qwen", shipped("chatml")).encode(PROBLEM) == Chat(
        tmp_path / "qwen", Prompt()
    ).encode(PROBLEM)


def test_prepare_counts_the_prompts_that_shorten_their_response(folder, tmp_path):
    rows = [{"prompt": "x" * length, "label": "1"} for length in (10, 150, 160, 300)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = Data(source=str(tmp_path / "rows.jsonl"), max_prompt_tokens=1000, too_long="drop")
    prepare(data, tmp_path / "out.jsonl", Prompt(), "math", folder, max_tokens=64)
    findings = Manifest.read(manifest_path(tmp_path / "out.jsonl")).details["findings"]
    assert (findings["shortened"]["count"], findings["too_long"]["count"]) == (2, 1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"tokenizer_class": "PreTrainedTokenizerFast"}) for family in loading.FAMILIES),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|stop|>"}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "bos_token": None}),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None}),
    ],
)
def test_a_tokenizer_is_the_same_without_looking_up_its_class(folder, family, changes):
    edit(folder / "config.json", model_type=family)
    edit(folder / "tokenizer_config.json", **changes)
    quick, slow = loading.load_checked(folder), loading._through_class(folder)
    assert loading._needs_no_class(folder) and quick.special_tokens_map == slow.special_tokens_map
    assert quick.backend_tokenizer.to_str() == slow.backend_tokenizer.to_str()


def test_a_class_still_supplies_the_first_token_that_no_file_names(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert loading.load_checked(folder).bos_token == "<s>"


@pytest.mark.slow
def test_a_chat_imports_no_torch_and_leaves_transformers_its_models(tmp_path):
    generate_model(tiny_config("qwen3"), tmp_path)
    script = """
import sys
from milepost.data import Chat
from milepost.recipe import Prompt
Chat(sys.argv[1], Prompt())
assert "torch" not in sys.modules
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
