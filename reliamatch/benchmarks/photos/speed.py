"""How fast `fit` embeds large photographs, and how it scales once they are embedded.

Times are processor seconds, summed over threads and child processes, so other work on the machine matters little.
"""

import multiprocessing
import os
import tempfile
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
from reliamatch.benchmarks.photos.common import DATA, OUT, Data, record
from reliamatch.benchmarks.photos.sets import load, sampled
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.experiments.provenance import peak_memory_mib
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.photos.cache import open_cache
from reliamatch.photos.network import MAX_DEFAULT_SIDE, feature_identity, open_pretrained
from reliamatch.photos.scanning import cache_key, file_contents, scan

LABELS = 100


def cpu_seconds(run: Callable[[], Any]) -> float:
    before = sum(os.times()[:4])
    run()
    return sum(os.times()[:4]) - before


def plain_script(folder: Path, model: Any, workers: int, half_precision: bool) -> Tensor:
    """Embedding as timm's documentation and torchvision's ImageFolder suggest it."""
    config = timm.data.resolve_data_config({"input_size": (3, MAX_DEFAULT_SIDE, MAX_DEFAULT_SIDE)}, model=model)
    images = torchvision.datasets.ImageFolder(folder, timm.data.create_transform(**config))
    with torch.inference_mode(), torch.autocast("cpu", enabled=half_precision):
        return torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(images, 16, num_workers=workers)])


def embedding(data: Data = DATA, out: Path = OUT, images: int = 16, repeats: int = 3) -> None:
    """Read and embed 12-megapixel JPEG files with an empty cache. Loading the network is not timed."""
    folder, source = data / "photos" / "large", sampled("eurosat", data)
    names = [f"camera/{number}.jpg" for number in range(images)]
    (folder / "camera").mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        if not (folder / name).exists():  # with grain, so that a file is as large and as slow to decode as a camera's
            grain = np.random.default_rng(number).integers(-8, 9, (3000, 4000, 1), np.int16)
            pixels = np.asarray(Image.open(source[number]).resize((4000, 3000), Image.Resampling.BICUBIC)) + grain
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
            speed = {"images_per_cpu_second": images / cpu_seconds(run)}
            rows.append({"method": method, "repeat": repeat, "images": images, "file_megabytes": megabytes} | speed)
    record(out / "embedding.csv", rows)


def many_features(count: int, features: np.ndarray) -> np.ndarray:
    """Real feature vectors, repeated with noise. Embedding that many images would take a day."""
    vectors = np.random.default_rng(0).standard_normal((count, features.shape[1]), np.float32)
    for start in range(0, count, len(features)):
        vectors[start : start + len(features)] += features[: count - start]
    return vectors


def as_if_embedded(work: Path, vectors: np.ndarray, truth: np.ndarray) -> None:
    """A folder of placeholder files, and a cache that has their features. `fit` decodes only its thumbnails."""
    paths = [f"{truth[row] if row < LABELS else f'unlabeled/{row // 1000}'}/{row}.bmp" for row in range(len(vectors))]
    for row, path in enumerate(paths):
        (work / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), row).save(work / "photos" / path)
    network = open_pretrained(photos.BACKBONE, None, Runtime.detect("cpu"))
    key = cache_key(feature_identity(network))
    with open_cache(work / "cache") as cache, cache:
        for content, vector in zip(file_contents(cache, work / "photos", paths, {}).values(), vectors, strict=True):
            cache.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", [key, content, content, vector.data])
    scan(work / "photos", paths, network, work / "cache")  # a first scan also reads each file's header


def _measured(step: str, run: Callable[[], Any]) -> dict[str, Any]:
    seconds = cpu_seconds(run)
    return {"step": step, "cpu_seconds": seconds, "peak_mib": peak_memory_mib(Runtime.detect("cpu")).get("ram")}


def _learner(count: int, features: np.ndarray, truth: np.ndarray, seed: int) -> list[dict[str, Any]]:
    vectors, model = many_features(count, features), FewLabelClassifier(warm_start=True, random_state=seed)

    def label_all(labels: int) -> None:
        model.fit(vectors, np.concatenate([truth[:labels], np.full(count - labels, -1)])).predict_proba(vectors)

    return [_measured("first fit", partial(label_all, LABELS)), _measured("refit", partial(label_all, LABELS + 10))]


def _command(work: Path, seed: int) -> list[dict[str, Any]]:
    run = partial(photos.fit, work / "photos", out=work / "result", seed=seed, device="cpu", cache=work / "cache")
    return [_measured("reliamatch fit", run)]


def scale(images: list[int], data: Data = DATA, out: Path = OUT, seeds: int = 3) -> None:
    """The learner, and then the whole of `fit`, once every image is embedded. Imports are not timed."""
    _, features, truth = load("eurosat", data)
    for count in images:
        work, rows = data / "photos" / f"scale-{count}", []
        if not (work / "ready").exists():
            as_if_embedded(work, many_features(count, features), truth)
            (work / "ready").touch()
        for seed in range(seeds):
            for job in partial(_learner, count, features, truth, seed), partial(_command, work, seed):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # for its peak memory
                    rows += [{"images": count, "seed": seed} | row for row in process.submit(job).result()]
        record(out / "scale.csv", rows, replacing="images")
