"""For the `frozen` budget: a data set as the features of a pretrained network, computed once."""

from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.data.catalog import DATASETS, Dataset, Parts, read_dataset, resized
from reliamatch.data.training import Labeled, fingerprint
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import load_tree, save_tree, set_aside
from reliamatch.errors import DamagedFile

FORMAT = "reliamatch-features", 1
CHUNK = 512  # images in one file, so that an interrupted embedding resumes


def features(name: str, backbone: str, root: Path, side: int, runtime: Runtime) -> Parts:
    """Centred on the training images' mean, and of length 1. No label enters."""
    return _features(DATASETS[name], name, backbone, root, side, runtime)


@lru_cache(maxsize=8)
def _features(dataset: Dataset, name: str, backbone: str, root: Path, side: int, runtime: Runtime) -> Parts:
    from reliamatch.photos.network import feature_identity, open_pretrained

    model = open_pretrained(backbone, side or None, runtime)
    runtime.tune_process()
    if dataset.embed:
        train, test, classes = dataset.embed(model)
    else:
        folder, (*parts, classes) = root / "features" / feature_identity(model), read_dataset(name, root)
        train, test = (Labeled(_embedded(images, model, folder), labels) for images, labels in parts)
    middle = train.images.mean(dim=0)
    train, test = (Labeled(F.normalize(vectors - middle), labels) for vectors, labels in (train, test))
    return train, test, classes


def _embedded(images: Tensor, model: Classifier, folder: Path) -> Tensor:
    from reliamatch.photos.scanning import progress_bar

    chunks = []
    with progress_bar("Embedding", len(images)) as bar:
        for chunk in images.split(CHUNK):
            path = folder / f"{fingerprint(chunk)}.safetensors"
            chunks.append(_cached(path, chunk, model))
            bar.update(len(chunk))
    return torch.cat(chunks)


def _cached(path: Path, images: Tensor, model: Classifier) -> Tensor:
    if path.exists():
        try:
            return load_tree(path, *FORMAT)
        except DamagedFile:
            set_aside(path)
    vectors = model.embed(resized(images, model.shape[-1]).expand(-1, 3, -1, -1))[0].cpu()
    save_tree(path, vectors, *FORMAT)
    return vectors
