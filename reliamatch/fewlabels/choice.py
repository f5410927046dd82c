"""Which of two models to deliver: the one that is expected to be better."""

from typing import NamedTuple

import numpy as np

from reliamatch.fewlabels.evidence import HeldOut, Interval, Z

# Before the labels are consulted, the pool is expected to remove this share of the mistakes, give or take.
POOL_GAIN, SPREAD = 0.25, 0.15


class Choice(NamedTuple):
    gain: Interval | None  # of the rival over the baseline on the held-out labels, in points
    rival_wins: bool


def compare(baseline: HeldOut, rival: HeldOut, expected: float = POOL_GAIN) -> Choice:
    """Weigh the difference on the held-out labels against `expected`, each by its certainty.

    A few labels measure a difference so coarsely that following them alone would often discard the better model.
    The interval is Bonett and Price's, for two classifiers that were tested on the same rows.
    """
    if not len(rival.rows):
        return Choice(None, expected > 0)
    weights = rival.weights
    count, wins, losses = (
        weights.sum(),
        weights @ (rival.hits & ~baseline.hits),
        weights @ (baseline.hits & ~rival.hits),
    )
    middle = (wins - losses) / (count + 2)
    variance = ((wins + losses + 2) / (count + 2) - middle**2) / (count + 2)
    ends = np.clip(middle + Z * np.sqrt(variance) * np.array([-1, 1]), -1, 1)
    gain = Interval(float(100 * (wins - losses) / count), *(100 * ends).tolist())

    error = (weights @ ~baseline.hits + 1) / (count + 2)
    return Choice(gain, bool(middle / variance + expected * error / (SPREAD * error) ** 2 > 0))
