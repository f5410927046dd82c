"""Which of the delivered model's predictions are accepted: the paper's three filters, once more."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import linkage, to_tree
from torch import Tensor

from reliamatch.config import FilterSettings
from reliamatch.data.training import UNLABELED
from reliamatch.extras import confident_share
from reliamatch.fewlabels.space import sample
from reliamatch.filters import CHUNK, Evidence, class_anchors, nearest_anchor, select, top_class
from reliamatch.photos.network import Head

COLUMNS = ["path", "label", "confidence", "status", "rejected_by", "note"]
NEAR = FilterSettings(anchor_quantile=0.02, alpha=1, anchor_per_class=False, confidence_filter=False)
SURE = 0.9  # also the confidence that results without thresholds of their own ask for
EXEMPLARS = 100  # of each class
MAX_POOL, CLUSTERED = 50_000, 300  # images among which they are sought: in all, and of a class
BY_CHANCE = 0.1  # how often a cluster of some size may lack a label by chance
MOST_TRUSTED = 15  # labels of a class. Many are seldom a random sample, so only a large cluster counts even then


class Exemplars(NamedTuple):
    """Images that stand for the classes. A few given labels would make poor anchors, so sure predictions join them."""

    features: Tensor
    labels: Tensor
    thresholds: Tensor | None = None  # the confidence that a prediction of each class must exceed
    strays: Tensor | None = None  # the centres of clusters that seem to be of no known class

    @classmethod
    def choose(cls, head: Head, features: Tensor, labels: Tensor, thresholds: np.ndarray, seed: int) -> Self:
        given, pool = ((labels != UNLABELED).nonzero()[:, 0], (labels == UNLABELED).nonzero()[:, 0])
        rows = torch.cat([given, pool[sample(len(pool), MAX_POOL, seed)]])
        confidence, predicted = top_class(head.logits(features[rows]).softmax(dim=1))
        sure = confident_share(confidence, predicted, 0.5) | (confidence > SURE)
        sure &= _like_the_given(features[rows], predicted, features[given], labels[given])
        chosen, strays = [], [features[:0]]
        for label in range(len(head.bias)):
            own, guessed = given[labels[given] == label], (labels[rows] == UNLABELED) & (predicted == label)
            own, places = (found[sample(len(found), CLUSTERED, seed)] for found in (own, guessed.nonzero()[:, 0]))
            members, kept = torch.cat([own, rows[places]]), torch.cat([own >= 0, sure[places]])
            for cluster in _strays(features[members], np.arange(len(members)) < len(own)):
                strays.append(features[members[cluster]].mean(dim=0, keepdim=True))
                kept[cluster] = False
            chosen.append(members[kept][sample(int(kept.sum()), EXEMPLARS, seed)])
        classes = torch.arange(len(chosen)).repeat_interleave(torch.tensor(list(map(len, chosen))))
        return cls(features[torch.cat(chosen)], classes, torch.from_numpy(thresholds).float(), torch.cat(strays))


def _strays(features: Tensor, given: np.ndarray) -> Iterator[list[int]]:
    """The clusters among one class's images that are too large to have no given label by chance.

    A model is also sure of many images of a class that nobody has labeled. They show as such a cluster.
    """
    waiting = [to_tree(linkage(F.normalize(features).numpy(), "ward"))] if len(features) > 1 else []
    while waiting:
        cluster = waiting.pop()
        members, share = cluster.pre_order(), cluster.count / len(features)
        if (1 - share) ** min(given.sum(), MOST_TRUSTED) / share > BY_CHANCE or cluster.is_leaf():
            continue
        if given[members].any():
            waiting += [cluster.left, cluster.right]
        else:
            yield members


def _like_the_given(features: Tensor, predicted: Tensor, given: Tensor, labels: Tensor) -> Tensor:
    """Whether each image is about as near to its class's given labels as those are to each other."""
    counts = labels.bincount()
    anchors = class_anchors(given, labels, len(counts))
    own = F.cosine_similarity(given, counts[labels, None] * anchors[labels] - given)[counts[labels] > 1]
    return F.cosine_similarity(features, anchors[predicted]) >= (own.quantile(0.02) if len(own) else -1)


def judge(head: Head, exemplars: Exemplars, features: Tensor, classes: list[str]) -> pd.DataFrame:
    """A row for each image: the columns of predictions.csv but its path, then `similarity` and `runner_up`."""
    anchors, parts = class_anchors(exemplars.features, exemplars.labels, len(classes)), []
    needed = torch.full_like(head.bias, SURE) if exemplars.thresholds is None else exemplars.thresholds
    for chunk in features.split(CHUNK):
        probabilities = head.logits(chunk).softmax(dim=1)
        evidence = Evidence(torch.arange(len(chunk)), chunk, probabilities, exemplars.features, exemplars.labels)
        selection, (first, second) = select(evidence, NEAR), probabilities.topk(2).indices.T
        similarity = nearest_anchor(chunk, anchors)[0]
        near = selection.kept["similarity"]
        if exemplars.strays is not None and len(exemplars.strays):
            near = near & (similarity > nearest_anchor(chunk, exemplars.strays)[0])
        agreed = near & selection.admitted
        kept = {"similarity": near, "agreement": agreed, "confidence": agreed & (selection.confidence > needed[first])}
        reasons = [*kept, ""]
        passed = torch.stack(list(kept.values())).sum(dim=0)
        columns = {
            "label": [classes[label] for label in first.tolist()],
            "confidence": selection.confidence.double().numpy(),
            "status": ["accepted" if admitted else "review" for admitted in kept["confidence"].tolist()],
            "rejected_by": [reasons[count] for count in passed.tolist()],
            "note": "",
            "similarity": similarity.numpy(),
            "runner_up": [classes[label] for label in second.tolist()],
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def class_probabilities(head: Head, features: Tensor, paths: Iterable[str], classes: list[str]) -> pd.DataFrame:
    return pd.DataFrame(head.logits(features).softmax(dim=1).numpy(), as_index(paths), pd.Index(classes, dtype=object))


def with_unreadable(judged: pd.DataFrame, unreadable: dict[str, str]) -> pd.DataFrame:
    """The table that users get: `judged`, which is indexed by path, and a row for each file that was skipped."""
    skipped = {"label": "", "status": "unreadable", "rejected_by": "", "note": list(unreadable.values())}
    table = pd.concat([judged, pd.DataFrame(skipped, index=as_index(unreadable))]) if unreadable else judged
    return table.sort_index().reset_index()[COLUMNS]


def as_index(paths: Iterable[str]) -> pd.Index:
    return pd.Index(list(paths), dtype=object, name="path")  # pandas' own strings refuse names that are not Unicode
