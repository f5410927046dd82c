"""A data set split for one run: labels, a pool, validation and test images."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from reliamatch.config import derive_seed
from reliamatch.data.catalog import DATASETS, Parts, read_dataset
from reliamatch.data.splits import class_places, stratified_split
from reliamatch.data.training import UNLABELED, Labeled, TrainingData, fingerprint
from reliamatch.errors import ReliaMatchError, check_name

UNKNOWN_CLASS = -2  # the true label of a pool image whose class is none of the benchmark's


@dataclass(frozen=True)
class Benchmark:
    """A split data set. A method is handed `data` and nothing else."""

    name: str
    data: TrainingData
    true_labels: Tensor  # of every training image, for measuring pseudo-labels afterwards. UNLABELED if nobody knows
    test: Labeled
    split: dict[str, Tensor]  # the "labeled", "pool" and "validation" rows of the official training set

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.true_labels, *self.test, note=self.data.fingerprint)


def load_benchmark(
    name: str,
    labels: int | None = None,
    seed: int = 0,
    root: str | Path = "data",
    pool_imbalance: float = 1,
    pool_unknown: float = 0,
    parts: Parts | None = None,
) -> Benchmark:
    """Load a data set, downloading it to `root` if need be, and keep `labels` of its labels.

    A `pool_imbalance` of 20 gives the pool a long tail: each class keeps less of it, down to a twentieth for the last.
    With a `pool_unknown` of 0.3, the last 30% of the classes appear in the pool alone, and make up 30% of it.
    `parts` stand in for the data set's own, such as its images at another size or their features.
    """
    dataset = DATASETS[check_name("data set", name, DATASETS)]
    train, test, classes = parts or read_dataset(name, Path(root).resolve())
    classes = classes[: len(classes) - math.ceil(round(pool_unknown * len(classes), 6))]
    if len(classes) < 2:
        raise ReliaMatchError(f"pool_unknown={pool_unknown} leaves {dataset.title} fewer than two classes.")
    truth = train.labels.masked_fill(train.labels >= len(classes), UNKNOWN_CLASS)
    known = (truth >= 0).nonzero()[:, 0]
    held = round(dataset.validation * len(known) / int((train.labels >= 0).sum()))
    labels, most = dataset.labels if labels is None else labels, len(known) - held
    if not len(classes) <= labels <= most:
        raise ReliaMatchError(f"{dataset.title} takes from {len(classes)} to {most} labels, not {labels}.")

    validation, rest = (known[rows] for rows in stratified_split(truth[known], held, derive_seed(seed, "validation")))
    chosen = stratified_split(truth[rest], labels, derive_seed(seed, "labeled"), dataset.equal_labels)
    labeled, pool = (rest[rows] for rows in chosen)
    if missing := set(range(len(classes))) - set(truth[labeled].tolist()):
        raise ReliaMatchError(
            f"The class {classes[min(missing)]!r} has too few images for test, validation and labels."
        )
    shares = pool_imbalance ** -np.linspace(0, 1, len(classes))
    pool = pool[class_places(truth[pool].numpy(), np.arange(len(pool))) < shares[truth[pool].numpy()]]
    if pool_unknown:
        pool = _with_strangers(pool, (truth == UNKNOWN_CLASS).nonzero()[:, 0], pool_unknown, seed)
        test = Labeled(*(part[test.labels < len(classes)] for part in test))
    pool = torch.cat([pool, (truth == UNLABELED).nonzero()[:, 0]]).sort().values

    rows = torch.cat([labeled, pool]).sort().values
    given = truth[rows].masked_fill(torch.isin(rows, pool), UNLABELED)
    data = TrainingData(train.images[rows], given, classes, Labeled(train.images[validation], truth[validation]))
    return Benchmark(name, data, truth[rows], test, {"labeled": labeled, "pool": pool, "validation": validation})


def _with_strangers(pool: Tensor, strangers: Tensor, share: float, seed: int) -> Tensor:
    """The largest pool of which they are this share."""
    size, draws = min(len(pool) / (1 - share), len(strangers) / share), np.random.RandomState(seed)
    parts = (pool, round(size * (1 - share))), (strangers, round(size * share))
    return torch.cat([rows[draws.permutation(len(rows))[:count]] for rows, count in parts])
