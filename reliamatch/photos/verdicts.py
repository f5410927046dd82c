"""Which of the delivered model's predictions are accepted: the paper's three filters, once more."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from reliamatch.config import FilterSettings
from reliamatch.data.training import UNLABELED
from reliamatch.extras import confident_share
from reliamatch.filters import CHUNK, Evidence, class_anchors, nearest_anchor, select, top_class
from reliamatch.photos.heads import MAX_POOL, sample, training_rows
from reliamatch.photos.network import Head

COLUMNS = ["path", "label", "confidence", "status", "rejected_by", "note"]
ACCEPTING = FilterSettings(anchor_quantile=0.02, alpha=1, anchor_per_class=False, threshold="capped", tau0=0.9)
EXEMPLARS = 100  # of each class


class Exemplars(NamedTuple):
    """Images that stand for the classes. A few given labels would make poor anchors, so sure predictions join them."""

    features: Tensor
    labels: Tensor

    @classmethod
    def choose(cls, head: Head, features: Tensor, labels: Tensor, seed: int) -> Self:
        rows = training_rows(labels, (labels == UNLABELED).nonzero()[:, 0], MAX_POOL, seed)
        confidence, predicted = top_class(head.logits(features[rows]).softmax(dim=1))
        sure = confident_share(confidence, predicted, 0.5) | (confidence > ACCEPTING.tau0)
        known = torch.where((labels[rows] == UNLABELED) & sure, predicted, labels[rows])
        members = [sample((known == label).nonzero()[:, 0], EXEMPLARS, seed) for label in range(len(head.bias))]
        return cls(features[rows[torch.cat(members)]], known[torch.cat(members)])


def judge(head: Head, exemplars: Exemplars, features: Tensor, classes: list[str]) -> pd.DataFrame:
    """A row for each image: the columns of predictions.csv but its path, then `similarity` and `runner_up`."""
    anchors, parts = class_anchors(*exemplars, len(classes)), []
    for chunk in features.split(CHUNK):
        probabilities = head.logits(chunk).softmax(dim=1)
        selection = select(Evidence(torch.arange(len(chunk)), chunk, probabilities, *exemplars), ACCEPTING)
        reasons = [*list(selection.kept)[1:], ""]
        passed = torch.stack(list(selection.kept.values())[1:]).sum(dim=0)
        first, second = probabilities.topk(2).indices.T.tolist()
        columns = {
            "label": [classes[label] for label in first],
            "confidence": selection.confidence.double().numpy(),
            "status": ["accepted" if admitted else "review" for admitted in selection.admitted.tolist()],
            "rejected_by": [reasons[count] for count in passed.tolist()],
            "note": "",
            "similarity": nearest_anchor(chunk, anchors)[0].numpy(),
            "runner_up": [classes[label] for label in second],
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def with_unreadable(judged: pd.DataFrame, unreadable: dict[str, str]) -> pd.DataFrame:
    """The table that users get: `judged`, which is indexed by path, and a row for each file that was skipped."""
    skipped = {"label": "", "status": "unreadable", "rejected_by": "", "note": list(unreadable.values())}
    table = pd.concat([judged, pd.DataFrame(skipped, index=as_index(unreadable))]) if unreadable else judged
    return table.sort_index().reset_index()[COLUMNS]


def as_index(paths: Iterable[str]) -> pd.Index:
    return pd.Index(list(paths), dtype=object, name="path")  # pandas' own strings refuse names that are not Unicode
