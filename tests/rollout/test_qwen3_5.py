"""What SGLang needs for a Qwen3.5, which it cannot serve on a CPU."""

from unittest.mock import MagicMock

import pytest

from milepost.errors import UserError
from milepost.rollout.fidelity import check_servable
from milepost.rollout.sglang.fleet import SGLangFleet
from tests.families.folders import in_transformers, published


def test_noise_spares_the_rotation_s_table_and_no_weight():
    SGLangFleet._randomize_weights(None, client := MagicMock())
    skipped = client.post.call_args.kwargs["skip_tensor_list"]
    names = ["model.layers.3.rotary_emb.axis_map", "model.layers.3.qkv_proj.weight"]
    assert [any(part in name for part in skipped) for name in names] == [True, False]


def test_a_text_model_under_names_that_sglang_skips_is_refused(tmp_path):
    published("qwen3_5", tmp_path / "published")
    in_transformers(tmp_path / "published").save_pretrained(tmp_path / "saved")
    assert check_servable(tmp_path / "published", "sglang") is None
    with pytest.raises(UserError, match="sglang would sample without it"):
        check_servable(tmp_path / "saved", "sglang")
