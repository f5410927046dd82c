"""What training delivers, with the evidence for it, and how a frozen backbone gets there."""

from dataclasses import dataclass

import numpy as np
import torch

from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.fewlabels.evidence import HeldOut, Interval
from reliamatch.photos.network import Head

# How the report and reliamatch.json name each value of --model.
TITLES = {"labels": "labels only", "pool": "with unlabeled images", "finetuned": "fine-tuned"}


@dataclass(frozen=True)
class Trained:
    """`FewLabelClassifier` explains the fields."""

    head: Head
    model: str
    reason: str
    delivered: HeldOut
    tried: tuple[HeldOut, ...]  # the baseline, then its rival if there was one
    gain: Interval | None  # of that rival
    accuracy: Interval | None
    thresholds: np.ndarray
    groups: np.ndarray


def as_head(fitted: FewLabelClassifier) -> Head:
    return Head(torch.from_numpy(fitted.coef_).float(), torch.from_numpy(fitted.intercept_).float())


def frozen(fitted: FewLabelClassifier) -> Trained:
    return Trained(
        head=as_head(fitted),
        model=fitted.model_,
        reason=fitted.reason_,
        delivered=fitted.held_out_[fitted.model_],
        tried=tuple(fitted.held_out_.values()),
        gain=fitted.gain_,
        accuracy=fitted.accuracy_,
        thresholds=fitted.thresholds_,
        groups=fitted.groups_,
    )
