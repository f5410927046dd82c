"""How long users wait for each command, through each interface. Run it from a checkout, on an idle machine."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from reliamatch.benchmarks.photos.common import DATA, Data
from reliamatch.benchmarks.photos.sets import load
from reliamatch.benchmarks.suite import save_rows
from reliamatch.engine.runtime import Runtime
from reliamatch.experiments import CHECKOUT, LOCAL

Command = list[Any]
CLI: Command = [sys.executable, "-m", "reliamatch"]
PAPERMILL: Command = [sys.executable, "-m", "papermill"]
MAKE: Command = ["make", "-C", CHECKOUT, f"PYTHON={sys.executable}"]
SIZES = 14, 200  # of the folders that are embedded from nothing
LABELS = 50


def python(code: str) -> Command:
    return [sys.executable, "-c", f"import reliamatch; {code}"]


def seconds(work: Path, *commands: Command) -> float:
    """From the start of these commands, all at once, to the end of the last."""
    began = time.perf_counter()
    with (work / "log").open("w") as log:
        running = [subprocess.Popen(list(map(str, one)), cwd=work, stdout=log, stderr=log) for one in commands]
        if any([process.wait() for process in running]):  # noqa: C419 (waits for all)
            raise RuntimeError((work / "log").read_text())
    return round(time.perf_counter() - began, 2)


def experiments(work: Path) -> Iterator[tuple[str, list[Command]]]:
    demo = ["-p", "BUDGET", "demo", "-p", "SEEDS", 1, "-p", "OUT", "papermill"]
    both = "[reliamatch.run(reliamatch.recipe(method), 'import') for method in ('reliamatch', 'supervised')]"
    yield "--help | CLI", [[*CLI, "--help"]]
    yield "demo | make", [[*MAKE, "demo", f"OUT={work / 'make'}"]]
    yield "demo, already trained | make", [[*MAKE, "demo", f"OUT={work / 'make'}"]]
    yield "demo, one seed | make", [[*MAKE, "demo", "SEEDS=1", f"OUT={work / 'once'}"]]
    yield "demo, one seed | CLI", [[*CLI, "demo", "-p", "SEEDS=1", "-p", "OUT=cli"]]
    yield "demo, one seed | notebook", [[*PAPERMILL, CHECKOUT / "notebooks/02_table1.ipynb", "out.ipynb", *demo]]
    yield "demo, one seed | import", [python(both)]
    yield "demo, one seed, two at once | CLI", [[*CLI, "demo", "-p", "SEEDS=1", "-p", f"OUT={n}"] for n in "ab"]


def own_images(work: Path, data: Path) -> Iterator[tuple[str, list[Command]]]:
    files = load("flowers", data).files
    for size in (*SIZES, len(files)):
        folder, cached = f"photos-{size}", size not in SIZES
        cache = data / "photos" / "cache" if cached else f"cache-{size}"
        for number, file in enumerate(files[:size]):
            place = work / folder / (file.parent.name if number < LABELS else "unlabeled")
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, place)
        fit = [*CLI, "fit", folder, "--out", f"result-{size}", "--cache", cache]
        yield f"check, {size} images | CLI", [[*CLI, "check", folder, "--cache", f"checked-{size}"]]
        if not cached:
            yield f"fit, {size} new images | CLI", [fit]
        yield f"fit, {size} cached images | CLI", [fit]

    call, options = f"{folder!r}, cache={str(cache)!r}", [f"result-{size}", folder, "--cache", cache]
    yield f"check, {size} images | import", [python(f"reliamatch.photos.check({folder!r}, cache='again')")]
    yield f"fit, {size} cached images | import", [python(f"reliamatch.photos.fit({call}, out='again-result')")]
    yield f"label, {size} cached images | import", [python(f"reliamatch.photos.label({call})")]
    yield f"predict, {size} cached images | CLI", [[*CLI, "predict", *options, "--out", "new.csv"]]
    yield f"evaluate, {size} cached images | CLI", [[*CLI, "evaluate", f"result-{SIZES[0]}", *options[1:]]]
    yield "export | CLI", [[*CLI, "export", f"result-{size}"]]


def main(data: Data = DATA, out: Path = LOCAL) -> None:
    """Write commands.csv. The photographs are TensorFlow's flowers, and up to 50 of them have a label."""
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        cases = (case for part in (experiments(work), own_images(work, data.resolve())) for case in part)
        rows = ({"case": case, "seconds": seconds(work, *commands)} for case, commands in cases)
        save_rows(out / "commands.csv", rows, Runtime.detect())


if __name__ == "__main__":
    typer.run(main)
