"""95% intervals in which the problem, not the sample, is the unit.

Samples of one problem succeed or fail together, so 30 problems with 16 samples each are 30 observations.
A plain standard error is 0 when all 30 agree. So, as Agresti and Coull do for a proportion, each interval
adds imagined problems at both ends of the range: they stand for the problems that 30 are too few to show.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean, variance

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Score:
    """An estimate and the ends of its 95% interval, as fractions."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def mean_score(shares: Sequence[float]) -> Score:
    """Return the mean of one share in [0, 1] a problem, with its interval.

    With one sample a problem this is the Agresti-Coull interval.
    """
    centre, spread = _padded(shares, ends=(0, 1), weight=Z**2 / 2)
    return _score(fmean(shares), centre, Z * sqrt(spread), lowest=0.0)


def mean_reward(means: Sequence[float]) -> Score:
    """Return Student's interval of one mean reward a problem. A reward has no ends at which to imagine problems."""
    from scipy.special import stdtrit

    margin = (
        float(stdtrit(len(means) - 1, 0.975)) * sqrt(variance(means) / len(means)) if len(means) > 1 else 0.0
    )
    return Score(fmean(means), fmean(means) - margin, fmean(means) + margin)


def paired_gain(before: Sequence[float], after: Sequence[float], shares: bool = True) -> Score:
    """Return the gain on the same problems, in the same order.

    With one sample each, this is Bonett and Price's interval.
    """
    return arm_difference([before], [after], shares)


def arm_difference(
    baseline: Sequence[Sequence[float]], arm: Sequence[Sequence[float]], shares: bool = True
) -> Score:
    """Return the difference of two [seeds, problems] tables.

    Both the problems and the seeds are taken to be drawn at random. The variance is that of the paired problems plus
    that of each side's mean over its seeds, and the degrees of freedom are Satterthwaite's. A side with one seed adds
    nothing, for nothing is known. Without `shares` the values are rewards, which have no bounds.
    """
    by_problem = [[fmean(seeds) for seeds in zip(*side, strict=True)] for side in (baseline, arm)]
    differences = [after - before for before, after in zip(*by_problem, strict=True)]
    centre, spread = _padded(differences, ends=(-1, 1), weight=shares)
    seeded = [
        (variance(map(fmean, side)) / len(side), len(side) - 1) for side in (baseline, arm) if len(side) > 1
    ]
    if not shares and (count := len(differences)) > 1:
        spread, seeded = 0.0, [*seeded, (variance(differences) / count, count - 1)]
    spread += sum(part for part, _ in seeded)
    quantile = Z
    if doubt := sum(part**2 / freedom for part, freedom in seeded):
        from scipy.special import stdtrit

        quantile = float(stdtrit(spread**2 / doubt, 0.975))
    margin = quantile * sqrt(spread)
    return (
        _score(fmean(differences), centre, margin, -1.0)
        if shares
        else Score(centre, centre - margin, centre + margin)
    )


def _padded(values: Sequence[float], ends: tuple[int, int], weight: float) -> tuple[float, float]:
    """Return the mean and its variance, with `weight` more observations at each end."""
    count = len(values) + 2 * weight
    centre = (sum(values) + weight * sum(ends)) / count
    squares = sum((value - centre) ** 2 for value in values) + weight * sum(
        (end - centre) ** 2 for end in ends
    )
    return centre, squares / count**2


def _score(value: float, centre: float, margin: float, lowest: float) -> Score:
    return Score(value, max(lowest, min(value, centre - margin)), min(1.0, max(value, centre + margin)))
