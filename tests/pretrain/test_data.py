from collections import Counter

import numpy as np
import pytest

from milepost.chain.corpora import index_corpus
from milepost.chain.folders import generate
from milepost.chain.freeze import freeze
from milepost.chain.steps import RunSteps
from milepost.corpus.indexed import IndexedDatasetBuilder
from milepost.corpus.sampling import Sequences
from milepost.corpus.tokenize import tokenize
from milepost.errors import UserError
from milepost.plan import make_plan
from milepost.pretrain import dna
from milepost.pretrain.batches import Batches
from milepost.recipe import load_recipe, run_id
from milepost.store import RunFolder
from tests.corpus.test_tokenize import blend
from tests.pretrain.runs import tiny_pretraining


def batches(folder, *overrides):
    recipe = tiny_pretraining(folder, *overrides)
    run = RunSteps.of(recipe, RunFolder(folder / run_id(recipe)), folder)
    freeze(recipe, run.folder)
    generate(recipe.model.sizes, run.models.base.hf, run.models.base.scratch)
    tokenize(run.corpus.corpus, run.corpus.path)
    index_corpus(recipe, run.folder, run.models.base.hf, run.corpus.path)
    return Batches(recipe, run.folder, run.models.base.hf, run.corpus.path)


def letters(found, split):
    examples = [example for number in range(found.counts[split]) for example in found.get(split, number)]
    return Counter(chr(token) for example in examples for token in example.tokens if token)


def test_a_blend_keeps_its_weights_and_its_splits(tmp_path):
    for letter in "abcd":
        (tmp_path / f"{letter}.txt").write_text(letter * 999)
    entries = [("a.txt", 3, "train"), ("b.txt", 1, "train"), ("c.txt", 1, "validation"), ("d.txt", 1, "test")]
    found = batches(
        tmp_path, f"corpus.source={blend(tmp_path, 'b.yaml', *entries)}", "validation.test_batches=1"
    )
    trained = letters(found, "train")
    assert trained.keys() == {"a", "b"}
    assert trained["a"] / trained["b"] == pytest.approx(3, abs=0.05)
    assert (letters(found, "validation").keys(), letters(found, "test").keys()) == ({"c"}, {"d"})


def test_no_token_is_in_two_splits_and_new_contents_get_new_maps(tmp_path):
    settings = [f"corpus.source={tmp_path}/a.txt", "corpus.split=80,20", f"corpus.index_maps={tmp_path}/maps"]
    for size in (100, 30):
        (tmp_path / "a.txt").write_text("t" * 8 * size + "v" * (2 * size - 1))
        found = batches(tmp_path, *settings)
        assert (letters(found, "train").keys(), letters(found, "validation").keys()) == ({"t"}, {"v"})
    assert len(list((tmp_path / "maps").iterdir())) == 4


def test_two_runs_may_make_the_same_maps_at_once(tmp_path, monkeypatch):
    arguments = (tiny_pretraining(tmp_path), "train", 8, 320, None, tmp_path / "maps")
    build, others = Sequences._open, []

    def overtaken(sequences, maps):
        monkeypatch.undo()
        others.append(Sequences(*arguments))
        return build(sequences, maps)

    monkeypatch.setattr(Sequences, "_open", overtaken)
    assert Sequences(*arguments)[7].tolist() == others[0][7].tolist()
    assert len(list((tmp_path / "maps").iterdir())) == 1


def test_a_split_too_small_for_a_sequence_is_an_error(tmp_path):
    (tmp_path / "a.txt").write_text("t" * 999)
    with pytest.raises(UserError, match=r"validation split .* has 30 tokens, and a sequence takes 33"):
        batches(tmp_path, f"corpus.source={tmp_path}/a.txt")


def test_a_token_beyond_the_vocabulary_is_an_error_before_training(tmp_path, shared):
    source = f"corpus.source={shared}/data/megatron/ag_news_prompt_inputs_document.bin"
    with pytest.raises(UserError, match="has the token 250,627, and the model's vocabulary ends at 319"):
        batches(tmp_path, source)


def test_a_set_made_with_another_tokenizer_than_the_exported_one_is_an_error(tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "set.bin"), np.uint16)
    builder.add_document(np.arange(257), [257])
    builder.finalize(str(tmp_path / "set.idx"))
    with pytest.raises(UserError, match=r"has the token 256, and corpus\.tokenizer, .* ends at 255"):
        batches(tmp_path, f"corpus.source={tmp_path}/set")


@pytest.mark.parametrize(("name", "warned"), [("a.fa", False), ("a.txt", True)])
def test_fasta_that_is_read_as_text_is_pointed_out(tmp_path, capsys, name, warned):
    (tmp_path / name).write_text(">one\n" + ("ACgt" * 15 + "\n") * 50)
    batches(tmp_path, f"corpus.source={tmp_path / name}", "corpus.dna=true")
    assert ("most often '\\n'" in "".join(capsys.readouterr())) == warned


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("ACgtN\0", "11ll11"),
        ("AR@C#-", "100100"),
        ("A|d__Bacteria;s__cat|Cg", "1" + "0" * 20 + "1l"),
        ("cat|ACGT", "00001111"),
        ("ACgt|d", "11ll00"),
        ("ACgt|D", "11ll00"),
        ("ACgt|", "11ll0"),
        ("a;s__cat\0cat", "000000001lll"),
    ],
)
def test_only_bases_count_and_lower_case_counts_less(text, weights):
    tokens = np.array(list(text.encode()), dtype=np.int32)
    assert dna.loss_weights(tokens, 0.1).tolist() == pytest.approx(
        [{"l": 0.1}.get(w) or int(w) for w in weights]
    )
    assert bytes(dna.upper_case(tokens).tolist()) == text.upper().encode()


def test_mock_data_for_dna_is_bases_of_both_cases(tmp_path):
    recipe = tiny_pretraining(tmp_path, "corpus.dna=true")
    generate(recipe.model.sizes, tmp_path / "hf")
    found = Batches(recipe, RunFolder(tmp_path / "run"), tmp_path / "hf", None)
    assert letters(found, "train").keys() == set("ACGTN")
    for example in found.get("validation", 0):
        assert np.unique(example.extras["weights"]).tolist() == pytest.approx([0.1, 1])


def test_the_steps_name_the_run_and_stopping_early_does_not(tmp_path):
    def name(*overrides):
        return run_id(tiny_pretraining(tmp_path, "train.schedule=constant", *overrides))

    assert name() == name("train.stop_at=2", "validation.every=3") != name("train.steps=5")


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("hyena_7b", "model.sizes.size=1b", "15 .*heads.* do not split over tp=8"),
        ("hyena_7b", "train.checkpoint_format=zarr", "should be torch_dist: .* zarr"),
        ("hyena_7b", "keep_optimizer=true", "needs a checkpoint"),
        ("hyena_tiny", "train.fp8=true", "needs Transformer Engine"),
        ("llama3_8b", "corpus.batch=511", r"no multiple of DP 2 .*512 works"),
        ("llama3_8b", "rollout.prompts=2", "It is for RL"),
        ("llama3_8b", "train.epochs=2", "train.epochs is for RL"),
        ("quickstart", "train.precision=fp16", "RL cannot afford"),
        ("quickstart", "model.source=recipe:hyena_tiny", "engine"),
        ("hyena_7b", "model.source=recipe:hyena_7b_finetune", "leads back to it"),
    ],
)
def test_plan_refuses(recipe, override, message):
    with pytest.raises(UserError, match=message):
        make_plan(load_recipe(recipe, [override])).require()


def test_plan_points_out_a_warm_up_longer_than_the_run():
    assert any("never reaches train.lr" in note for note in make_plan(load_recipe("hyena_7b")).suggestions)
