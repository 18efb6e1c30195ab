from pathlib import Path

import pytest

from milepost.errors import UserError
from milepost.recipe import dump_recipe, list_recipes, load_cells, load_function, load_recipe


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("name", list_recipes())
def test_a_shipped_recipe_survives_freezing(name):
    recipe = load_recipe(name)
    assert load_recipe(write("frozen.yaml", dump_recipe(recipe))) == recipe


def test_extends_and_overrides_merge_key_by_key():
    write(
        "mine.yaml",
        "extends: quickstart\ntrain: {lr: 3e-5}\neval: {arithmetic: null, more: {source: arithmetic}}\n",
    )
    recipe = load_recipe("mine.yaml", ["train.steps=7", "rollout={samples: 2}"])
    assert (recipe.train.lr, recipe.train.steps, recipe.train.precision) == (3e-5, 7, "fp32")
    assert (recipe.rollout.samples, recipe.rollout.max_tokens, list(recipe.eval)) == (2, 24, ["more"])


def test_another_source_inherits_nothing_that_described_the_first():
    write("base.yaml", "extends: quickstart\nmodel: {revision: v1}\n")
    model = load_recipe(write("mine.yaml", "extends: base\nmodel: {source: Qwen/Qwen3-0.6B}\n")).model
    assert (model.revision, model.sizes) == ("main", None)


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbfextends: quickstart\r\ntrain:\r\n  lr: 2e-5\r\n  steps: 010\r\n",
        "extends: quickstart\ntrain: {lr: '0.00002', steps: 10.0}\n".encode("utf-16"),
        "# A note\n---\n\nextends: quickstart\nreward: Last_Number\ntrain: {lr: 2.0E-5, precision: FP32}\n",
    ],
)
def test_a_recipe_as_people_type_it(text):
    assert load_recipe(write("mine.yaml", text)) == load_recipe("quickstart", ["train.lr=0.00002"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lrr: 1", r"mine.yaml, line 3: train.lrr is not a setting. Did you mean train.lr\?"),
        ("lr: 1", "Did you mean `train: lr`.* train.lr"),
        ("extend: quickstart", r"Did you mean extends\?"),
        ("eval: {a: {source: arithmetic, sample: 2}}", r"Did you mean eval.a.samples\?"),
        (
            "train: {steps: 0}\nseed: x",
            r"(?s)line 3: seed is 'x'.*line 2: train.steps is 0, but should be greater",
        ),
        ("train: {steps: yes}", "should be a number"),
        ("train: {lr: .nan}", "finite"),
        ("train: {lr: 1}\ntrain: {steps: 1}", "line 3: train is also set on line 2"),
        ("train:\n\tlr: 1", "line 3: this is not valid YAML"),
        ("train: 5", "should hold settings"),
        ("data: {source: data/sums.jsonl}", "data.source: there is no file data/sums.jsonl"),
        ("model: {source: ./gone}", "model.source: there is no folder ./gone"),
        ("reward: maths", "should be math, last_number, deepscaler, gsm8k, or your own"),
        ("reward: gone:score", "Cannot find the function gone:score"),
        ("branch: gone", "not a finished checkpoint"),
        ("megatron: &a {b: *a}", "nested more than 32"),
        ("seed: " + "[" * 5000, "nested more than 32"),
        ("#" * 2_000_000, "a recipe may have"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write("mine.yaml", f"extends: quickstart\n{text}\n"))


def test_unknown_and_circular_names():
    with pytest.raises(UserError, match=r"Did you mean quickstart\?"):
        load_recipe("quikstart")
    write("a.yaml", "extends: b")
    with pytest.raises(UserError, match="leads back"):
        load_recipe(write("b.yaml", "extends: a"))


def test_paths_are_found_beside_the_recipe_or_here_but_not_in_both():
    write("recipes/mine.yaml", "extends: quickstart\ndata: {source: sums.csv}\nreward: beside:score\n")
    write("recipes/sums.csv", "")
    write("recipes/beside.py", "def score(response, label):\n    return 0.5\n")
    recipe = load_recipe("mine", folders=[Path("recipes")])
    assert recipe.data.source == str(Path("recipes/sums.csv").resolve())
    assert load_function(recipe.reward)("", "") == 0.5
    write("sums.csv", "")
    with pytest.raises(UserError, match="could be"):
        load_recipe("recipes/mine.yaml")


def test_a_sweep_multiplies_its_lists_and_named_cells():
    write(
        "config/recipes/wide.yaml",
        "extends: quickstart\nsweep:\n  seed: [1, 2]\n  plain: {}\n  fast: {train.lr: 1e-4}\n",
    )
    cells = load_cells("wide")
    assert {name: (cell.seed, cell.train.lr) for name, cell in cells.items()} == {
        "wide.plain_seed-1": (1, 1e-5),
        "wide.plain_seed-2": (2, 1e-5),
        "wide.fast_seed-1": (1, 1e-4),
        "wide.fast_seed-2": (2, 1e-4),
    }
    assert load_recipe("wide.fast_seed-2") == cells["wide.fast_seed-2"]
    with pytest.raises(UserError, match=r"cell \S+: train.lrr is not a setting"):
        load_cells("wide", ["sweep={train.lrr: [1]}"])
