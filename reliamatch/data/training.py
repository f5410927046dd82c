"""Everything that a method may see: images, the given labels, and a validation set to choose a round with."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from reliamatch.errors import ReliaMatchError

UNLABELED = -1

Class = str | int  # a name, or the number that the user's labels give it


class Labeled(NamedTuple):
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class TrainingData:
    images: Tensor  # uint8 (N, channels, height, width), or float (N, width) feature vectors
    labels: Tensor  # (N,) indices into `classes`; UNLABELED for the pool
    classes: tuple[Any, ...]  # all names, or all numbers
    validation: Labeled | None = None  # with labels as `class_indices` reads them

    @classmethod
    def from_arrays(
        cls, images: Any, labels: Any, validation: tuple[Any, Any] | None = None, classes: Any = None
    ) -> Self:
        """Check a user's arrays. Labels are integers, with -1 for the pool, and index `classes` if it is given."""
        images, labels = _pair(images, labels)
        present = labels[labels != UNLABELED].unique()
        if len(present) < 2:
            raise ReliaMatchError("At least two classes need a labeled image.")
        names = tuple(present.tolist()) if classes is None else _names(classes)
        if classes is not None and present.tolist() != list(range(len(names))):
            raise ReliaMatchError(f"Each of the {len(names)} classes needs a label, but labels has {present.tolist()}.")

        def numbered(given: Tensor) -> Tensor:
            return torch.where(given == UNLABELED, given, torch.searchsorted(present, given))

        held_out = None
        if validation is not None:
            if not isinstance(validation, Sequence) or len(validation) != 2:
                raise ReliaMatchError("validation must be a pair: (images, labels).")
            held_images, held_labels = _pair(*validation)
            if held_images.shape[1:] != images.shape[1:] or not torch.isin(held_labels, present).all():
                raise ReliaMatchError("Validation images need the training images' shape, and labels of their classes.")
            held_out = Labeled(held_images, torch.tensor(_numbers(names))[numbered(held_labels)])
        return cls(images, numbered(labels), names, held_out)

    @cached_property
    def labeled_ids(self) -> Tensor:
        return (self.labels != UNLABELED).nonzero()[:, 0]

    @cached_property
    def pool_ids(self) -> Tensor:
        return (self.labels == UNLABELED).nonzero()[:, 0]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.images, self.labels, *(self.validation or ()), note=repr(tuple(map(str, self.classes))))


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


def class_indices(labels: Any, classes: Sequence[Class]) -> Tensor:
    """Each label's place in `classes`. A label is a class itself or, where the classes are names, its place already."""
    places: dict[Class, int] = {number: place for place, number in enumerate(_numbers(classes))}
    places |= {name: place for place, name in enumerate(classes)}
    given = _as_array(labels)
    if given.ndim != 1:
        raise ReliaMatchError(f"Expected one label for each image, but the labels have shape {given.shape}.")
    try:
        return torch.tensor([places[label] for label in given.tolist()])
    except KeyError as unknown:
        raise ReliaMatchError(f"The label {unknown} is none of the model's classes, {list(classes)[:20]}.") from None


def _numbers(classes: Sequence[Class]) -> list[int]:
    return [name if isinstance(name, int) else place for place, name in enumerate(classes)]


def _names(classes: Any) -> tuple[Class, ...]:
    if isinstance(classes, Mapping):
        if set(classes) != set(range(len(classes))):
            raise ReliaMatchError(f"The keys of classes must be the labels 0 to {len(classes) - 1}: {list(classes)}.")
        classes = [classes[label] for label in range(len(classes))]
    if isinstance(classes, Set) or np.ndim(classes) != 1:
        raise ReliaMatchError(
            "classes must be a list of names in the order of the labels, or a dict from label to name."
        )
    given = np.asarray(classes)
    names = tuple(given.tolist() if given.dtype.kind in "iu" else map(str, classes))
    if len(set(names)) < len(names):
        raise ReliaMatchError(f"Two classes have the same name: {list(names)}.")
    return names


def _as_array(labels: Any) -> np.ndarray:
    return np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)


def _pair(images: Any, labels: Any) -> Labeled:
    images, labels = as_images(images), _as_array(labels)
    if labels.shape != (len(images),):
        raise ReliaMatchError(f"There are {len(images)} images, but the labels have shape {labels.shape}.")
    return Labeled(images, signed_labels(labels))


def signed_labels(labels: np.ndarray) -> Tensor:
    """Checked integers, with -1 for an unlabeled image."""
    if labels.dtype.kind not in "iu" or labels.min() < UNLABELED:
        raise ReliaMatchError("Labels must be integers from 0, with -1 for an unlabeled image.")
    signed = labels.astype(np.int64)
    if labels.dtype.kind == "u" and labels.max() == (top := np.iinfo(labels.dtype).max):
        # An unsigned array stores -1 as its largest value. Far above every other label, that value can be nothing else.
        if labels[labels != top].max(initial=0) >= top // 2:
            raise ReliaMatchError(
                f"In {labels.dtype} labels, {top} could be a class or a -1 that has wrapped around. "
                "Convert them with labels.astype(int), and then give the unlabeled images -1."
            )
        signed[labels == top] = UNLABELED
    return torch.from_numpy(signed)
