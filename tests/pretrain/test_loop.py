import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from milepost.chain.steps import RunSteps
from milepost.corpus.indexed import IndexedDataset
from milepost.errors import GuardError, UserError
from milepost.pretrain.batches import Batches
from milepost.recipe import load_recipe
from milepost.report.scores import write_report
from milepost.store import MANIFEST, Manifest
from milepost.trainer.group import TrainerGroup
from tests.pretrain.runs import pretrain, run
from tests.runs import column, layout, untimed

pytestmark = pytest.mark.slow

OVERLAPS = [
    f"megatron.{key}=true"
    for key in ("overlap_grad_reduce", "overlap_param_gather", "average_in_collective", "align_param_gather")
] + ["megatron.bucket_size=2000"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pretraining")


@pytest.fixture(scope="module")
def alone(folder):
    return pretrain(folder / "alone", "logging.tensorboard=true", export=True)


def agree(one, other, tolerance=1e-5):
    for ours, theirs in zip(untimed(one), untimed(other), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance)
    assert all(column(one, "grad_norm"))


def shared_inputs(finished):
    recipe = load_recipe(finished.recipe)
    return RunSteps.of(recipe, finished, finished.path.parent / "shared")


def test_the_run_is_plain_torch_with_warm_up_cosine_decay_and_undecayed_norms(alone):
    inputs = shared_inputs(alone)
    batches = Batches(inputs.recipe, alone, inputs.models.base.hf, None)
    model = AutoModelForCausalLM.from_pretrained(inputs.models.base.hf, dtype=torch.float32)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0.0), (2, 0.1))
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98))

    def loss_of(model, split, number):
        tokens = torch.tensor(np.stack([example.tokens for example in batches.get(split, number)])).long()
        return model(tokens, labels=tokens).loss

    rows = alone.read_metrics()
    assert rows[0]["starting_validation_loss"] == pytest.approx(
        loss_of(model, "validation", 0).item(), rel=1e-5
    )
    for number, (row, rate) in enumerate(zip(rows, (0, 1e-3, 0.75e-3, 0.25e-3), strict=True)):
        adam.zero_grad()
        (loss := loss_of(model, "train", number)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
        assert [row["loss"], row["grad_norm"], row["lr"]] == pytest.approx(
            [loss.item(), norm, rate], rel=1e-5
        )
    exported = AutoModelForCausalLM.from_pretrained(alone.model)
    for trained in (model, exported):
        assert rows[-1]["validation_loss"] == pytest.approx(
            loss_of(trained, "validation", 0).item(), rel=1e-5
        )
    assert rows[-1]["validation_loss"] < rows[0]["starting_validation_loss"]


def test_tensorboard_and_the_report_have_the_losses(alone):
    events = EventAccumulator(str(alone.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(alone, "loss"))
    assert all(column(alone, "tflops"))
    assert write_report(alone.path)[0].startswith("Validation loss fell from")
    assert "Validation loss fell from" in alone.report.read_text()


@pytest.mark.parametrize(
    "settings",
    [
        layout(4, tp=2, cp=2),
        layout(2, tp=2, sequence=False),
        [*layout(4, pp=2, vp=2), *OVERLAPS],
        [*layout(2), *OVERLAPS, "train.gc_every=2", "train.micro_batch=null"],
    ],
    ids=["tp-sp-cp", "tp", "pp-vp-dp-overlapped", "dp-overlapped"],
)
def test_each_parallelism_gives_the_loss_of_one_process(alone, folder, request, settings):
    agree(pretrain(folder / request.node.callspec.id, *settings), alone)


def test_hyena_learns_dna_in_parallel_as_in_one_process(folder):
    bases = np.random.default_rng(0).choice(list("ACGTacgtNR"), (40, 50))
    (folder / "bases.fa").write_text("".join(f">record\n{''.join(record)}\n" for record in bases))
    settings = [f"corpus.source={folder}/bases.fa", "corpus.dna=true", "train.steps=3", "train.epsilon=1e-5"]
    one, four = (
        pretrain(folder / name, *settings, *parallel, family="hyena")
        for name, parallel in {"hyena": [], "hyena-tp-sp-cp": layout(4, tp=2, cp=2)}.items()
    )
    agree(four, one)


def test_stopping_early_and_resuming_is_exact_and_crosses_layouts(alone, folder):
    stopped = pretrain(folder / "stopped", "train.stop_at=1")
    assert stopped.saved_steps() == [1]
    assert untimed(pretrain(stopped.path, "train.stop_at=3")) == untimed(alone)[:3]
    traced = pretrain(stopped.path, *layout(2, pp=2), "profile.first_step=4")
    agree(traced, alone)
    traces = {file.name: json.loads(file.read_text()) for file in traced.traces.iterdir()}
    assert len(traces) == 4
    for rank in (0, 1):
        assert any(node["name"] == "aten::mm" for node in traces[f"host-rank{rank}.json"]["nodes"])
        assert any(
            event.get("name") == "aten::mm" for event in traces[f"device-rank{rank}.json"]["traceEvents"]
        )


def test_fp16_skips_the_steps_that_overflow_and_resumes_with_its_scale(alone, folder):
    settings = [
        "train.precision=fp16",
        "megatron.initial_loss_scale=16777216",
        "megatron.hysteresis=1",
        "train.steps=10",
    ]
    whole = pretrain(folder / "fp16", *settings)
    scales, norms = column(whole, "loss_scale"), column(whole, "grad_norm")
    assert norms[0] is None and scales[1] == scales[0] / 2
    first = next(index for index, norm in enumerate(norms) if norm)
    assert column(whole, "lr")[first : first + 2] == [0, 1e-3]
    assert norms[first] == pytest.approx(column(alone, "grad_norm")[0], rel=0.5)
    pretrain(folder / "fp16-resumed", *settings, f"train.stop_at={first + 2}")
    assert untimed(pretrain(folder / "fp16-resumed", *settings)) == untimed(whole)


def test_fine_tuning_starts_from_the_weights_with_or_without_the_optimiser(alone, folder):
    source = f"model.source={alone.checkpoint(4)}"
    fresh, kept = (
        pretrain(folder / f"tuned-{keep}", source, f"keep_optimizer={keep}") for keep in (False, True)
    )
    for tuned in (fresh, kept):
        assert (
            tuned.read_metrics()[0]["starting_validation_loss"] == alone.read_metrics()[-1]["validation_loss"]
        )
        assert column(tuned, "lr") == column(alone, "lr")
    assert column(fresh, "loss")[:2] == column(kept, "loss")[:2]
    assert column(fresh, "loss")[2] != column(kept, "loss")[2]
    assert Manifest.read(kept.checkpoint(4) / MANIFEST).details["counters"]["inherited"] == 4


def test_fine_tuning_refuses_another_tokenizer(alone, folder, shared):
    tokenizer = f"corpus.tokenizer={shared}/data/text/test_model.model"
    with pytest.raises(UserError, match=r"corpus\.tokenizer has 1,000 tokens"):
        pretrain(folder / "other", f"model.source={alone.model}", tokenizer)


def test_a_gradient_that_is_not_finite_stops_the_run_unsaved(folder):
    with pytest.raises(GuardError, match="were not saved"):
        pretrain(folder / "nan", "train.lr=1e30")
    assert not (folder / "nan" / "checkpoints").exists()


def test_a_validation_in_which_nothing_counts_is_no_loss_of_zero(folder):
    (folder / "protein.fa").write_text(">one\n" + "MKVL" * 500 + "\n>two\n" + "MKVL" * 500)
    with pytest.raises(GuardError, match="No token of the validation batches counts"):
        pretrain(
            folder / "protein", f"corpus.source={folder}/protein.fa", "corpus.dna=true", "corpus.split=6,3,1"
        )


def test_a_trainer_that_differs_from_the_recipe_stops_the_run(folder, monkeypatch):
    build = TrainerGroup.build

    def build_in_bf16(group, *folders):
        group.recipe = group.recipe.model_copy(
            update={"train": group.recipe.train.model_copy(update={"precision": "bf16"})}
        )
        build(group, *folders)

    monkeypatch.setattr(TrainerGroup, "build", build_in_bf16)
    with pytest.raises(GuardError, match="parameters: bfloat16, where the recipe asks for float32"):
        pretrain(folder / "bf16")


def test_on_a_book_the_validation_loss_falls_below_the_unigram_entropy(folder, shared):
    """The last tenth of the file is mostly its licence, so the tenth before that validates."""
    text = shared / "data/text"
    settings = [
        f"corpus.source={text}/botchan.txt",
        f"corpus.tokenizer={text}/test_model.model",
        "corpus.split=80,10,10",
        "model.sizes={num_hidden_layers: 1, hidden_size: 64, intermediate_size: 128}",
        "train={steps: 80, lr: 1e-2, min_lr: 1e-3, warmup: 5, micro_batch: 32, save_every: 80}",
        "validation.every=80",
        "profile=null",
    ]
    finished = run(load_recipe("llama3_small", settings), folder / "book")
    tokens = IndexedDataset(str(shared_inputs(finished).corpus.path / "part0"))
    for split in (0, 1):
        shares = np.array(list(Counter(tokens[split].tolist()).values())) / len(tokens[split])
        assert finished.read_metrics()[-1]["validation_loss"] < -(shares * np.log(shares)).sum()


def test_on_a_genome_the_validation_loss_falls_to_that_of_four_letters(folder, shared):
    settings = [f"corpus.source={shared}/data/genome/lambda_virus.fa", "train.steps=30", "corpus.length=128"]
    rows = run(load_recipe("hyena_tiny", settings), folder / "genome").read_metrics()
    assert rows[-1]["validation_loss"] < 1.02 * math.log(4) < rows[0]["starting_validation_loss"]
    assert rows[-1]["test_loss"] < 1.02 * math.log(4)
