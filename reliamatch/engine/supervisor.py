"""Watches over training: the curve, the clock, progress reports, checkpoints, time limits and Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reliamatch.config import Settings
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.history import History
from reliamatch.engine.storage import load_tree, save_tree
from reliamatch.engine.trainer import Span, Trainer
from reliamatch.errors import TimeLimit

FORMAT = "reliamatch-checkpoint", 1
CHECKPOINT_SECONDS = 20.0


class Progress(NamedTuple):
    round: int
    images: int
    total_images: int
    validation_error: float | None  # the latest one measured


def first_round_path(folder: Path, settings: Settings, fingerprint: str) -> Path:
    """Where runs that differ only in their filters find the first round that they share."""
    return folder / f"{settings.without_filters().run_id(fingerprint)}.first-round.safetensors"


class Supervisor:
    """With a `folder`, checkpoints are kept there under the run's identity, so changed settings never find them."""

    def __init__(
        self,
        trainer: Trainer,
        folder: Path | None,
        time_limit: float | None,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.trainer, self.on_progress = trainer, on_progress
        self.deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self.mark = self.saved_at = time.monotonic()
        self.history = History(LabeledSet.of(trainer.data))
        self.built = False
        self.checkpoint = self.first_round = None
        if folder is not None:
            settings, fingerprint = trainer.settings, trainer.data.fingerprint
            self.checkpoint = folder / f"{settings.run_id(fingerprint)}.safetensors"
            self.first_round = first_round_path(folder, settings, fingerprint)
            if found := next((path for path in (self.checkpoint, self.first_round) if path.exists()), None):
                saved = load_tree(found, *FORMAT)
                trainer.load(saved["trainer"])
                self.history = History.from_tree(saved["history"])

    def train(self, span: Span) -> float | None:
        """Train the rest of a round, and return its validation error."""
        trainer, history = self.trainer, self.history
        if not self.built and trainer.step < span.steps.stop:
            trainer.build(history.labeled)
            self.built = True
            self.charge("compiling")
        every = math.ceil(trainer.total_steps / trainer.settings.curve_points)
        with _held_signals() as signals:
            for _ in trainer.train(history.labeled, span, every):
                finished = trainer.step == span.steps.stop
                if finished or (trainer.step % every == 0 and span.steps.stop - trainer.step > every / 2):
                    self._add_curve_point()
                if finished and not history.rounds and trainer.settings.rounds > 1:
                    self._save(self.first_round)
                self._report()
                now = time.monotonic()
                late = now >= self.deadline and trainer.step < trainer.total_steps
                if signals or late or now - self.saved_at >= CHECKPOINT_SECONDS:
                    self._save(self.checkpoint)
                if signals:
                    break
                if late:
                    advice = "Run the same command to resume." if self.checkpoint else "It had no checkpoint folder."
                    raise TimeLimit(f"The time limit came at step {trainer.step} of {trainer.total_steps}. {advice}")
        if trainer.step < span.steps.stop:  # the program's own signal handler ran, and let it go on
            return self.train(span)
        return history.curve[-1]["validation_error"]

    def charge(self, activity: str) -> None:
        """Count the time since the last charge as spent on `activity`."""
        self.trainer.runtime.synchronize()
        before, self.mark = self.mark, time.monotonic()
        self.history.seconds[activity] = self.history.seconds.get(activity, 0.0) + self.mark - before

    def _add_curve_point(self) -> None:
        trainer, history = self.trainer, self.history
        self.charge("steps")
        loss, validation = trainer.mean_loss(), trainer.data.validation
        error = trainer.settled_model(history.labeled).error(*validation) if validation else None
        self.charge("validation")
        history.curve.append(
            {
                "round": len(history.rounds) + 1,
                "images": trainer.step * trainer.images_per_step,
                "seconds": sum(history.seconds.values()),
                "loss": loss,
                "validation_error": error,
            }
        )

    def _report(self) -> None:
        if self.on_progress:
            trainer, history = self.trainer, self.history
            images, total = (steps * trainer.images_per_step for steps in (trainer.step, trainer.total_steps))
            error = history.curve[-1]["validation_error"] if history.curve else None
            self.on_progress(Progress(len(history.rounds) + 1, images, total, error))

    def _save(self, path: Path | None) -> None:
        if path is not None:
            self.charge("steps")
            self.trainer.check_loss()  # a diverged model never replaces a sound checkpoint
            save_tree(path, {"trainer": self.trainer.state(), "history": self.history.to_tree()}, *FORMAT)
            self.charge("checkpoints")
            self.saved_at = self.mark


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM until the `with` ends, so that a checkpoint can be saved. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in numbers}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
