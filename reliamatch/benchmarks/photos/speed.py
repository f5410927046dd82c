"""How fast `fit` embeds large photographs, and how it scales once they are embedded."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor

from reliamatch import photos
from reliamatch.benchmarks.photos.common import DATA, OUT, SIDE, SOURCES, SPLITS, Data, embedded, record
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.experiments.provenance import peak_memory_mib
from reliamatch.photos.cache import open_cache
from reliamatch.photos.network import MAX_DEFAULT_SIDE, feature_identity, open_pretrained
from reliamatch.photos.scanning import cache_key, file_contents, scan


def plain_script(folder: Path, model: Any, workers: int, half_precision: bool) -> Tensor:
    """Embedding as timm's documentation and torchvision's ImageFolder suggest it."""
    config = timm.data.resolve_data_config({"input_size": (3, MAX_DEFAULT_SIDE, MAX_DEFAULT_SIDE)}, model=model)
    images = torchvision.datasets.ImageFolder(folder, timm.data.create_transform(**config))
    with torch.inference_mode(), torch.autocast("cpu", enabled=half_precision):
        return torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(images, 16, num_workers=workers)])


def embedding(data: Data = DATA, out: Path = OUT, images: int = 64, repeats: int = 5) -> None:
    """Read and embed 12-megapixel JPEG files with an empty cache. Loading the network is not timed."""
    folder, source = data / "photos" / "large", SOURCES["cifar10"](data, download=True)
    names = [f"camera/{number}.jpg" for number in range(images)]
    (folder / "camera").mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        if not (folder / name).exists():  # with grain, so that a file is as large and as slow to decode as a camera's
            grain = np.random.default_rng(number).integers(-8, 9, (3000, 4000, 1), np.int16)
            pixels = np.asarray(source[number][0].resize((4000, 3000), Image.Resampling.BICUBIC)) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name, quality=92)
    assert len(list((folder / "camera").iterdir())) == images, f"{folder} holds files of a larger run"

    def ours(network: Classifier) -> None:
        with tempfile.TemporaryDirectory() as cache:
            scan(folder, names, network, cache)

    contenders: dict[str, Callable[[], Any]] = {}
    for half in sorted({False, Runtime.detect("cpu").half_precision}):
        network = open_pretrained(photos.BACKBONE, None, Runtime.detect("cpu", half_precision=half))
        precision, workers = "bfloat16" if half else "float32", torch.get_num_threads()
        contenders[f"timm + DataLoader, {precision}"] = partial(plain_script, folder, network.backbone, workers, half)
        contenders[f"reliamatch, {precision}"] = partial(ours, network)
    megabytes, rows = np.mean([(folder / name).stat().st_size for name in names]) / 10**6, []
    for repeat in range(repeats):
        for method, run in contenders.items():
            start = time.perf_counter()
            run()
            speed = {"images_per_second": images / (time.perf_counter() - start)}
            rows.append({"method": method, "repeat": repeat, "images": images, "file_megabytes": megabytes} | speed)
    record(out / "embedding.csv", rows, ["method"], ["images_per_second"])


def as_if_embedded(work: Path, count: int, features: Tensor, truth: Tensor) -> None:
    """A folder of `count` files with 300 labels, and a cache that holds a real feature vector plus noise for each.

    Embedding that many would take hours. `fit` reads the files' names and times, and decodes only its thumbnails.
    """
    paths = [f"{int(truth[row]) if row < 300 else f'unlabeled/{row // 1000}'}/{row}.bmp" for row in range(count)]
    for row, path in enumerate(paths):
        (work / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), row).save(work / "photos" / path)
    noise, network = torch.Generator().manual_seed(0), open_pretrained(photos.BACKBONE, SIDE, Runtime.detect("cpu"))
    with open_cache(work / "cache") as cache, cache:
        contents = file_contents(cache, work / "photos", paths, {})
        identity = cache_key(feature_identity(network))
        for row, content in enumerate(contents.values()):
            vector = features[row % len(features)] + 0.5 * torch.randn(features.shape[1], generator=noise)
            cache.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", [identity, content, content, vector.numpy().data])


def timed_fit(work: Path, seed: int) -> dict[str, Any]:
    photos.fit(work / "photos", out=work / "result", image_size=SIDE, seed=seed, device="cpu", cache=work / "cache")
    return {"peak_mib": peak_memory_mib(Runtime.detect("cpu")).get("ram")}


def scale(images: int, data: Data = DATA, out: Path = OUT, seeds: int = 5) -> None:
    """The whole of `fit` in a new process, imports included, once every image is in the cache."""
    work, rows = data / "photos" / f"scale-{images}", []
    if not (work / "ready").exists():
        as_if_embedded(work, images, *embedded(data, "cifar10", SPLITS["cifar10"][1]))
        (work / "ready").touch()
    for seed in range(seeds):
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit(timed_fit, work, seed).result()
        rows.append({"images": images, "seed": seed, "seconds": time.perf_counter() - start} | measured)
    if rows:
        record(out / f"scale_{images}.csv", rows, ["images"], ["seconds", "peak_mib"])
