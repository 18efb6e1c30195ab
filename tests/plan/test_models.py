"""What `plan` makes of a model's config, before any node is asked for."""

import json

import pytest
from typer.testing import CliRunner

from milepost.cli import app
from milepost.errors import UserError
from milepost.models import read_config
from milepost.models.positions import context_length, with_rope
from milepost.plan import make_plan
from milepost.recipe import load_recipe, run_id
from milepost.rehearsal.shrinking import shrink
from milepost.weights.generate import generate_model
from tests.models.tiny import FURTHER, tiny_config
from tests.runs import layout, tiny_recipe

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SPLIT_FP8 = ["rollout.engine=sglang", "rollout.fp8=true", "rollout.engine_devices=2", "cluster.devices=2"]


def recipe_of(folder, config, *overrides):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps(config))
    return tiny_recipe(folder, f"model.source={folder / 'model'}", "model.sizes=null", *overrides)


@pytest.mark.parametrize("family", ["phi3", "olmo3", "olmoe", "gemma2"])
def test_a_family_that_would_not_train_rightly_is_refused(tmp_path, family):
    with pytest.raises(UserError, match=f"model_type is '{family}'.*mistral"):
        make_plan(recipe_of(tmp_path, {"model_type": family}, "model.load=bridge"))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.rope_type"),
        ({"rope_scaling": YARN | {"beta": 2}}, "rope_scaling.beta"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_its_name(tmp_path, changes, name):
    with pytest.raises(UserError, match=name):
        make_plan(recipe_of(tmp_path, tiny_config("qwen3", **changes))).require()


def test_an_unknown_key_is_pointed_out(tmp_path):
    plan = make_plan(recipe_of(tmp_path, tiny_config("qwen3", own_scale=2)))
    assert plan.problems == [] and "own_scale" in " ".join(plan.suggestions)


@pytest.mark.parametrize(
    "name", ["Qwen3-0.6B", "Qwen3-235B-A22B-FP8", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "DeepSeek-V3"]
)
def test_published_configs_have_no_unknown_key(shared, tmp_path, name):
    plan = make_plan(recipe_of(tmp_path, read_config(shared / "models" / name), "model.load=bridge"))
    assert "config.json has" not in " ".join(plan.suggestions)


def test_yarn_stretches_the_context_whether_the_config_or_the_recipe_has_it(tmp_path):
    plain, long = tiny_config("qwen3"), "rollout.max_tokens=1500"
    assert "context of 512" in make_plan(without := recipe_of(tmp_path, plain, long)).problems[0]
    stretched = recipe_of(tmp_path, plain, long, "model.rope_scaling={rope_type: yarn, factor: 4}")
    assert make_plan(stretched).problems == [] and run_id(stretched) != run_id(without)
    assert make_plan(recipe_of(tmp_path, plain | {"rope_scaling": YARN}, long)).model.context == 2048


def test_a_second_stage_stretches_the_original_context_and_not_the_firsts():
    first = with_rope(tiny_config("qwen3"), {"type": "yarn", "factor": 2})
    second = with_rope(first, {"type": "yarn", "factor": 4})
    assert (second["max_position_embeddings"], second["rope_scaling"]) == (2048, YARN)
    assert with_rope(second, {"type": "yarn", "factor": 4}) == second


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "yarn", "factor": 2}, 1024),
        ({"type": "linear", "factor": 2}, 1024),
        ({"type": "default"}, 512),
    ],
)
def test_an_earlier_stretch_goes_with_its_scaling(scaling, context):
    assert context_length(with_rope(with_rope(tiny_config("qwen3"), YARN), scaling)) == context


def test_a_recipe_can_replace_a_scaling_that_is_refused(tmp_path):
    config = tiny_config("qwen3", rope_scaling={"type": "dynamic", "factor": 2.0})
    assert make_plan(recipe_of(tmp_path, config, "model.rope_scaling={type: default}")).problems == []


def test_multi_token_prediction_is_refused_when_asked_for(tmp_path):
    config = tiny_config("glm4_moe", num_nextn_predict_layers=1)
    [problem] = make_plan(
        recipe_of(tmp_path, config, "model.load=bridge", "megatron.mtp_num_layers=1")
    ).problems
    assert "remove megatron.mtp_num_layers" in problem


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("deepseek_v3", {"quantization_config": {}}, ["rollout.engine=sglang"], "set rollout.fp8 to true"),
        ("deepseek_v3", {"n_group": 4, "topk_group": 2}, [], "num_experts_per_tok / topk_group = 1"),
        (
            "deepseek_v3",
            {"rms_norm_eps": 1e-5},
            ["rollout.engine=sglang"],
            "latent attention rms_norm_eps=1e-05",
        ),
        ("glm4_moe", {"rope_scaling": YARN}, [], "only where partial_rotary_factor is 1"),
        ("glm4_moe", {}, SPLIT_FP8, "dense MLP of width 96 over 2 ranks"),
        ("qwen3_5_text", {}, ["rollout.engine=sglang"], "SGLang has no CPU kernels"),
        ("qwen3_5_text", {}, ["rollout.engine=vllm"], "cannot send a qwen3_5_text's weights to vllm"),
        ("qwen3_5_text", {}, layout(8, tp=2, cp=4), "4 key heads of the delta rule do not split"),
        ("gpt_oss", {}, ["rollout.fp8=true"], "No engine reads a gpt_oss in block FP8"),
        ("gpt_oss", {}, layout(2, etp=2), "set parallel.etp to 1"),
        ("gpt_oss", {"rope_scaling": None}, [], "rope_scaling is missing"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tmp_path, family, changes, settings, message):
    assert message in " ".join(
        make_plan(recipe_of(tmp_path, tiny_config(family, **changes), *settings)).problems
    )


def test_kimis_tokenizer_and_tool_calls_are_refused_by_name(tmp_path):
    recipe = recipe_of(tmp_path, tiny_config("deepseek_v3", model_type="kimi_k2"), "tools=[calculator]")
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "chat_template": "{{ tools }}<|tool_call_argument_begin|>",
    }
    (tmp_path / "model" / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    code, calls = make_plan(recipe).problems
    assert "own code (TikTokenTokenizer)" in code and "Kimi-K2's tool calls" in calls

    tokenizer["auto_map"] = {"AutoProcessor": "processing.Processor"}
    (tmp_path / "model" / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    assert make_plan(recipe).problems == [calls]


def test_a_model_that_is_published_in_fp8_is_on_the_disk_once():
    plan = make_plan(load_recipe("deepseek_v3"))
    assert plan.footprint.disk["download"] == plan.model.parameters and "fp8" not in plan.footprint.disk


def test_sglang_may_serve_a_window_only_while_no_sequence_outgrows_it(tmp_path):
    config, sglang = (
        tiny_config("mistral", sliding_window=100),
        ["model.load=bridge", "rollout.engine=sglang"],
    )
    [problem] = make_plan(recipe_of(tmp_path, config, *sglang)).problems
    assert "sglang ignores the model's sliding_window of 100" in problem
    assert make_plan(recipe_of(tmp_path, config, *sglang, "data.max_prompt_tokens=88")).problems == []


def test_a_folder_with_only_a_config_is_not_said_to_lack_a_token(tmp_path):
    plan = make_plan(recipe_of(tmp_path, tiny_config("qwen3"), "reward=deepscaler"))
    assert plan.problems == [] and "tokenizer is not here" in " ".join(plan.skipped)


@pytest.mark.parametrize("family", ["qwen2", *FURTHER])
def test_a_rehearsal_keeps_the_models_own_keys(tmp_path, family):
    own = {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    small = shrink(recipe_of(tmp_path, tiny_config(family, **own), "model.load=bridge"), on_gpu=False).recipe
    assert own.items() <= small.model.sizes.items() and make_plan(small).problems == []


@pytest.mark.parametrize("place", ["", "lora_adapter"])
@pytest.mark.parametrize("command", ["download", "convert", "quantize", "evaluate", "sizes"])
def test_every_command_refuses_a_folder_with_an_adapter(tmp_path, command, place):
    generate_model(tiny_config("qwen3"), model := tmp_path / "model")
    (model / place).mkdir(exist_ok=True)
    (model / place / "adapter_config.json").write_text("{}")
    further = {"sizes": [], "evaluate": [str(tmp_path / "out"), "--problems=arithmetic"]}
    result = CliRunner().invoke(app, [command, str(model), *further.get(command, [str(tmp_path / "out")])])
    assert "holds a PEFT adapter" in str(result.exception)
    with pytest.raises(UserError, match="holds a PEFT adapter"):
        make_plan(load_recipe("quickstart", [f"model.source={model}"]))


def test_the_advice_for_serving_a_shared_expert_in_fp8_works_at_once():
    fp8 = ["rollout.fp8=true"]
    advice = " ".join(make_plan(load_recipe("glm4_5_355b", fp8)).problems)
    assert "set rollout.ep (32 works)" in advice and "set rollout.deepep" in advice
    assert (
        make_plan(load_recipe("glm4_5_355b", [*fp8, "rollout.ep=32", "rollout.deepep=auto"])).problems == []
    )
    [problem] = make_plan(load_recipe("deepseek_v3", ["rollout.deepep=null"])).problems
    assert problem.endswith("set rollout.deepep.")
