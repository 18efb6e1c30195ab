"""What the samples of one problem score."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from statistics import fmean

from milepost.evaluation.responses import Response
from milepost.grading.exact import Answer


def accuracy(samples: Sequence[Response]) -> float:
    return fmean(sample.correct for sample in samples)


def pass_at(k: int, samples: Sequence[Response]) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a correct one. It is unbiased."""
    failures = sum(not sample.correct for sample in samples)
    return 1 - comb(failures, k) / comb(len(samples), k)


def majority(samples: Sequence[Response]) -> float:
    """Say whether the commonest answer is correct. A tie counts as a fair draw among its answers.

    Votes are pooled without a look at the label, which would pool the right answer's forms and no others.
    """
    votes = defaultdict(list)
    for sample in samples:
        if sample.final_answer is not None:
            votes[Answer.read(sample.final_answer).key].append(sample)
    most = max(map(len, votes.values()), default=0)
    return fmean(accuracy(group) for group in votes.values() if len(group) == most) if votes else 0.0
