"""Everything that a method may see: images, the given labels, and a validation set to choose a round with."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from reliamatch.errors import ReliaMatchError

UNLABELED = -1


class Labeled(NamedTuple):
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class TrainingData:
    images: Tensor  # uint8 (N, channels, height, width), or float (N, width) feature vectors
    labels: Tensor  # (N,) indices into `classes`; UNLABELED for the pool
    classes: tuple[str, ...]
    validation: Labeled | None = None

    @classmethod
    def from_arrays(
        cls, images: Any, labels: Any, validation: tuple[Any, Any] | None = None, classes: Any = None
    ) -> Self:
        """Check a user's arrays. Labels are integers, with -1 for the pool, and index `classes` if it is given."""
        images, labels = _pair(images, labels)
        present = labels[labels != UNLABELED].unique()
        if len(present) < 2:
            raise ReliaMatchError("At least two classes need a labeled image.")
        if classes is not None and present.tolist() != list(range(len(classes))):
            raise ReliaMatchError(
                f"Each of the {len(classes)} classes needs a label, but labels has {present.tolist()}."
            )

        def numbered(given: Tensor) -> Tensor:
            return torch.where(given == UNLABELED, given, torch.searchsorted(present, given))

        held_out = None
        if validation is not None:
            held_images, held_labels = _pair(*validation)
            if held_images.shape[1:] != images.shape[1:] or not torch.isin(held_labels, present).all():
                raise ReliaMatchError("Validation images need the training images' shape, and labels of their classes.")
            held_out = Labeled(held_images, numbered(held_labels))
        names = tuple(map(str, present.tolist() if classes is None else classes))
        return cls(images, numbered(labels), names, held_out)

    @cached_property
    def labeled_ids(self) -> Tensor:
        return (self.labels != UNLABELED).nonzero()[:, 0]

    @cached_property
    def pool_ids(self) -> Tensor:
        return (self.labels == UNLABELED).nonzero()[:, 0]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.images, self.labels, *(self.validation or ()), note=repr(self.classes))


def fingerprint(*tensors: Tensor, note: str = "") -> str:
    digest = hashlib.sha256(note.encode())
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def as_images(array: Any) -> Tensor:
    """uint8 (N, C, H, W) from grey or RGB images with their channels first, last or absent; or feature vectors."""
    try:
        images = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))
    except (ValueError, TypeError) as error:
        raise ReliaMatchError(f"Expected an array of images of one size: {error}") from error
    if images.ndim not in (2, 3, 4) or not images.numel():
        raise ReliaMatchError(f"Expected an array of images, but its shape is {tuple(images.shape)}.")
    if images.ndim == 2:
        if not images.isfinite().all():
            raise ReliaMatchError("The feature vectors hold NaN or infinite values.")
        return images.float()
    if images.dtype != torch.uint8:
        raise ReliaMatchError(
            f"Images must be uint8 from 0 to 255, not {images.dtype}, whose range is unknown. "
            "For values from 0 to 1: (255 * images).round().astype('uint8')."
        )
    if images.ndim == 3:
        images = images[:, None]
    elif images.shape[1] not in (1, 3):
        if images.shape[3] not in (1, 3):
            raise ReliaMatchError(f"Images need 1 or 3 channels, but their shape is {tuple(images.shape)}.")
        images = images.permute(0, 3, 1, 2)
    return images.contiguous()


def _pair(images: Any, labels: Any) -> Labeled:
    images, labels = as_images(images), np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if labels.shape != (len(images),):
        raise ReliaMatchError(f"There are {len(images)} images, but the labels have shape {labels.shape}.")
    if labels.dtype.kind not in "iu" or labels.min() < UNLABELED:
        raise ReliaMatchError("Labels must be integers from 0, with -1 for an unlabeled image.")
    return Labeled(images, torch.from_numpy(labels.astype(np.int64)))
