"""Trains one run at a time on one device, in this process or in a long-lived one that keeps its compiled code."""

import gc
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

import torch
from filelock import Timeout

from reliamatch.config import Settings
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import locked
from reliamatch.engine.supervisor import Progress, first_round_path
from reliamatch.errors import DataUnavailable, ReliaMatchError, TimeLimit, WriteFailed
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.records import run_name
from reliamatch.experiments.results import key
from reliamatch.experiments.run import benchmark_for, run


class Ending(NamedTuple):
    state: Literal["done", "busy", "paused", "no data", "cannot write", "failed", "crashed"]
    message: str


@dataclass(frozen=True)
class Station:
    """Where a worker trains, and until when."""

    asked: Parameters
    device: str
    deadline: float  # on the wall clock, which processes share
    shared: bool

    def attempt(self, settings: Settings, on_progress: Callable[[Progress], None]) -> Ending:
        try:
            return self._train(settings, on_progress)
        except Timeout:
            return Ending("busy", "another worker has this run, or the first round that it shares")
        except TimeLimit as pause:
            return Ending("paused", str(pause))
        except DataUnavailable as error:
            return Ending("no data", str(error))
        except WriteFailed as error:
            return Ending("cannot write", f"{error} Once that is mended, the same command resumes.")
        except ReliaMatchError as error:
            return Ending("failed", str(error))
        except Exception as error:  # one run's failure never stops the others
            traceback.print_exc()
            return Ending("crashed", f"{type(error).__name__}: {error}".splitlines()[0])

    def _train(self, settings: Settings, on_progress: Callable[[Progress], None]) -> Ending:
        asked, folder = self.asked, self.asked.out / settings.budget / "checkpoints"
        asked.load_sources()
        runtime = runtime_for(self.device, asked)
        if asked.with_code(settings) != settings:
            raise ReliaMatchError(
                "The code was edited after this run was planned. Start the command or the kernel again."
            )
        with (
            locked(folder / f"{key(settings)}.claim.lock", wait=False),
            ExitStack() as first_round_claim,
            self._log(settings) as log,
        ):
            family = key(settings.without_filters())
            first_round_claim.enter_context(locked(folder / f"{family}.first-round.lock", wait=False))
            with locked(asked.out / f"{settings.dataset}.download.lock"):
                benchmark = benchmark_for(settings, asked.data, runtime)
            if first_round_path(folder, settings, benchmark.fingerprint).exists():
                first_round_claim.close()

            def report(progress: Progress) -> None:
                if progress.round > 1:
                    first_round_claim.close()
                log(progress)
                on_progress(progress)

            record = run(
                settings,
                asked.out,
                data=benchmark,
                filters=asked.filters if settings.custom_filters else (),
                runtime=runtime,
                test=asked.score == "test",
                time_limit=self.deadline - time.time(),
                on_progress=report,
                shared_device=self.shared,
            )
        return Ending("done", f"{getattr(record, asked.error):.2f}% {asked.score} error, {record.seconds:.0f} s")

    @contextmanager
    def _log(self, settings: Settings) -> Iterator[Callable[[Progress], None]]:
        """Writes a run's scalars for TensorBoard, if that is asked for."""
        if not self.asked.tensorboard:
            yield lambda _: None
            return
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ReliaMatchError("These logs need TensorBoard: pip install tensorboard") from None
        with SummaryWriter(self.asked.out / "logs" / run_name(settings, key(settings))) as writer:

            def log(progress: Progress) -> None:
                for name, value in progress.scalars.items():
                    writer.add_scalar(name, value, progress.images)

            yield log


def runtime_for(device: str, asked: Parameters) -> Runtime:
    return Runtime.detect(device) if asked.compile else Runtime.detect(device, compile=False)


class Worker:
    """A process that trains the runs it is sent. After a crash, a fresh one takes its place."""

    def __init__(self, station: Station, threads: int) -> None:
        self.station, self.threads = station, threads
        self.settings: Settings | None = None  # the run in hand
        self.process: multiprocessing.process.BaseProcess | None = None

    def start(self, settings: Settings) -> None:
        if self.process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.station, self.threads))
            self.process.start()
            theirs.close()
        self.settings = settings
        with suppress(OSError):  # it has died, which `receive` will report
            self.connection.send(settings.model_dump())

    def receive(self) -> Progress | Ending:
        try:
            news = self.connection.recv()
        except (EOFError, OSError):
            return Ending("crashed", f"its process ended with status {self.stop()}, perhaps for lack of memory")
        if isinstance(news, Ending) and news.state == "crashed":
            self.stop()  # its CUDA context may be unusable
        return news

    def interrupt(self) -> None:
        """A run in hand saves a checkpoint before it ends."""
        if self.process is not None and self.settings is not None:
            self.process.terminate()
            self.settings = None

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        with suppress(EOFError, OSError):
            self.connection.send(None)
            while process.is_alive():
                if self.connection.poll(0.1):
                    self.connection.recv()
        process.join()
        self.connection.close()
        return process.exitcode


def _serve(connection: Connection, station: Station, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the queue sends one SIGTERM, and two would lose the step
    torch.set_num_threads(threads)
    with suppress(EOFError, OSError):  # the queue is gone
        while values := connection.recv():
            connection.send(station.attempt(Settings(**values), connection.send))
            gc.collect()  # free the run's CUDA graph now, and not while the next one is being recorded
