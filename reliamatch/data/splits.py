"""Seeded, stratified splits."""

import numpy as np
import torch
from torch import Tensor


def stratified_split(labels: Tensor, count: int, seed: int, equal: bool = False) -> tuple[Tensor, Tensor]:
    """`count` rows with every class present, in the classes' proportions or `equal` ones, and the other rows.

    Both ascend. With one seed, a smaller count gives a subset of a larger one.
    """
    classes = labels.numpy()
    # NumPy promises that RandomState's stream never changes, so a seed names the same split for good.
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(classes))
    places = class_places(classes, shuffled)
    if equal:
        places = (places * np.bincount(classes)[classes]).round()
    order = shuffled[places[shuffled].argsort(kind="stable")]
    return torch.from_numpy(np.sort(order[:count])), torch.from_numpy(np.sort(order[count:]))


def class_places(classes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each row, the share of its class that comes before it in `order`."""
    places = np.empty(len(classes))
    for label in np.unique(classes):
        members = order[classes[order] == label]
        places[members] = np.arange(len(members)) / len(members)
    return places
