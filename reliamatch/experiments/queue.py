"""The one queue behind the notebooks and the command line: it lists runs, and trains those that are missing.

Its whole state is the results folder. A record marks a run as done and a file lock marks it as taken, so any
number of queues can work in one folder.
"""

import math
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait

import torch

from reliamatch.config import Settings
from reliamatch.engine.supervisor import Progress
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments.cost import Costs, duration
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.records import read_records
from reliamatch.experiments.results import Results, changes_from_recipe, key, shipped, spell
from reliamatch.experiments.status import StatusLine
from reliamatch.experiments.worker import Ending, Station, Worker, runtime_for

RETRY_SECONDS = 1.0


class Queue:
    def __init__(self, runs: Sequence[Settings], asked: Parameters) -> None:
        self.runs, self.asked = list(runs), asked
        self.failures: list[str] = []

    def results(self) -> Results:
        """The user's own runs, and the shipped ones if she asked for them."""
        records = [*read_records(self.asked.out), *(shipped() if self.asked.shipped else ())]
        return Results(records, untested=self.asked.score == "validation")

    def missing(self) -> list[Settings]:
        results = self.results()
        return [settings for settings in self.runs if not results.find(settings)]

    def plan(self, listed: int | None = None, probe: bool = True) -> str:
        """What is done, what is missing and about how long that will take here. At most `listed` runs are named."""
        asked, results, devices = self.asked, self.results(), self.asked.device_names
        runtime = runtime_for(devices[0], asked)
        costs = Costs([*results, *shipped()], runtime, probe)
        lines, estimates = [], []
        for settings in self.runs:
            if record := results.find(settings):
                status = f"done: {getattr(record, asked.error):.2f}%"
            else:
                estimates.append(seconds := costs.seconds(settings))
                status = f"to train: {duration(seconds)}" if seconds else "to train"
            lines.append(f"  {status:<20}{name(settings)}")
        if listed is not None and len(lines) > listed:
            lines[listed:] = [f"  and {len(lines) - listed} more"]
        done = len(self.runs) - len(estimates)
        head = f"Budget {asked.chosen_budget}: {len(self.runs)} runs, {done} done, {len(estimates)} to train"
        if estimates and all(estimates):
            total = sum(filter(None, estimates)) / min(len(devices), len(estimates))
            where = runtime.name if len(devices) == 1 else f"{len(devices)} x {runtime.name}"
            head += f", about {duration(total)} on {where}" + (", plus compiling" if runtime.compile else "")
        return "\n".join(filter(None, [asked.budget_notice, f"{head}.", *lines]))

    def train(self, in_process: bool = False) -> None:
        """Train what is missing, until the time limit. A run that fails is noted in `failures`."""
        asked, missing = self.asked, self.missing()
        self.failures = []
        if not missing:
            return
        deadline = time.time() + (asked.time_limit or math.inf)
        devices = (asked.device_names * asked.workers)[: len(missing)]
        own_code = not all(map(asked.can_send, missing))
        with _Schedule(missing, deadline, self.failures) as schedule:
            if in_process or own_code or (len(devices) == 1 and not devices[0].startswith("cuda")):
                _train_here(schedule, Station(asked, devices[0], deadline, shared=False))
            else:
                plain = asked.replace(filters=())
                stations = [Station(plain, device, deadline, shared=devices.count(device) > 1) for device in devices]
                threads = max(1, torch.get_num_threads() // len(devices))
                _train_in_workers(schedule, [Worker(station, threads) for station in stations])
        if schedule.waiting:
            print(f"The time limit came with {len(schedule.waiting)} runs left. The same command resumes them.")

    def check(self) -> None:
        """Stop if any run failed, so that the exit status tells of an incomplete table."""
        if self.failures:
            count, reasons = len(self.failures), " ".join(dict.fromkeys(self.failures))
            raise ReliaMatchError(f"The results are incomplete: {count} runs failed or could not start. {reasons}")


def name(settings: Settings) -> str:
    changes = spell(changes_from_recipe(settings))
    method = f"{settings.method} ({changes})" if changes else settings.method
    return f"{settings.dataset}/{settings.labels} {settings.backbone} {method} seed {settings.seed}"


class _Schedule:
    """Hands out runs in order of priority, and shows how they fare."""

    def __init__(self, runs: list[Settings], deadline: float, failures: list[str]) -> None:
        self.waiting, self.deadline, self.failures = list(runs), deadline, failures
        self.taken: set[str] = set()
        self.not_before: dict[str, float] = {}
        self.images: dict[str, int] = {}  # how far each run has come
        self.trained = 0  # images, in this sitting
        self.status = StatusLine()

    def __enter__(self) -> "_Schedule":
        return self

    def __exit__(self, *_: object) -> None:
        self.status.clear()

    @property
    def open(self) -> bool:
        return bool(self.taken) or (bool(self.waiting) and time.time() < self.deadline)

    def take(self) -> Settings | None:
        now = time.time()
        for settings in self.waiting if now < self.deadline else ():
            if (run := key(settings)) not in self.taken and self.not_before.get(run, 0) <= now:
                self.taken.add(run)
                return settings
        return None

    def advance(self, settings: Settings, progress: Progress) -> None:
        error = "" if progress.validation_error is None else f", validation {progress.validation_error:.1f}%"
        where = f"{settings.method} seed {settings.seed}, round {progress.round}/{settings.rounds}{error}"
        if not self.images:  # starting up and compiling would spoil the estimate
            self.status.started = time.monotonic()
        self.trained += progress.images - self.images.get(key(settings), progress.images)
        self.images[key(settings)] = progress.images
        self._show(where)

    def finish(self, settings: Settings, ending: Ending) -> None:
        self.taken.remove(key(settings))
        if ending.state == "busy":
            self.not_before[key(settings)] = time.time() + RETRY_SECONDS
            if not self.taken:
                self._show("waiting for another command")
        elif ending.state != "paused":
            ended = [settings]
            idle = [other for other in self.waiting if key(other) not in self.taken]
            if ending.state == "no data":
                ended = [other for other in idle if other.dataset == settings.dataset]
            elif ending.state == "cannot write":  # whatever the others trained would be lost too
                ended = idle
            self.waiting = [other for other in self.waiting if other not in ended]
            if ending.state != "done":
                self.failures += [ending.message] * len(ended)
            verb = "done" if ending.state == "done" else "FAILED"
            self.status.say(f"{verb} {name(settings)}: {ending.message}")

    def _show(self, text: str) -> None:
        if self.status.due:
            left = sum(settings.images - self.images.get(key(settings), 0) for settings in self.waiting)
            self.status.show(self.trained, self.trained + left, text)


def _train_here(schedule: _Schedule, station: Station) -> None:
    while schedule.open:
        if settings := schedule.take():
            schedule.finish(settings, station.attempt(settings, partial(schedule.advance, settings)))
        else:
            time.sleep(RETRY_SECONDS / 4)


def _train_in_workers(schedule: _Schedule, workers: list[Worker]) -> None:
    try:
        while schedule.open:
            for worker in workers:
                if worker.settings is None and (settings := schedule.take()):
                    worker.start(settings)
            busy = [(worker, worker.settings) for worker in workers if worker.settings]
            ready = wait([worker.connection for worker, _ in busy], timeout=RETRY_SECONDS / 4)
            for worker, settings in busy:
                if worker.connection in ready:
                    if isinstance(news := worker.receive(), Ending):
                        worker.settings = None
                        schedule.finish(settings, news)
                    else:
                        schedule.advance(settings, news)
    finally:
        for worker in workers:
            worker.interrupt()
        for worker in workers:
            worker.stop()
