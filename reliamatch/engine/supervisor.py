"""Watches over training: the rounds' lengths, the curve, the clock, progress, checkpoints, time limits and Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reliamatch.config import Settings
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.history import History, Round, StopReason
from reliamatch.engine.storage import load_tree, save_tree, set_aside
from reliamatch.engine.trainer import Span, Trainer
from reliamatch.errors import DamagedFile, ReliaMatchError, TimeLimit
from reliamatch.filters import Evidence, Selection

FORMAT = "reliamatch-checkpoint", 1
CHECKPOINT_SECONDS = 20.0


class Progress(NamedTuple):
    round: int
    images: int
    total_images: int
    validation_error: float | None  # the latest one measured
    scalars: dict[str, float]  # at a point of the curve: loss, validation_error, pool_share, and what the method logs


def first_round_path(folder: Path, settings: Settings, fingerprint: str) -> Path:
    """Where runs that differ only in their filters find the first round that they share."""
    return folder / f"{settings.without_filters().run_id(fingerprint)}.first-round.safetensors"


def intact_checkpoint(path: Path) -> Any:
    """None if the file is absent or damaged. A damaged one is named and set aside, and its run starts again."""
    try:
        return load_tree(path, *FORMAT) if path.exists() else None
    except DamagedFile:
        set_aside(path)
        return None


def round_ends(total_steps: int, settings: Settings) -> list[int]:
    """0, then the step at which each round ends."""
    lengths = torch.ones(settings.rounds, dtype=torch.float64)
    lengths[0], lengths[-1] = settings.first_round, settings.last_round
    ends = [0, *(total_steps * lengths.cumsum(0) / lengths.sum()).round().long().tolist()]
    if len(set(ends)) < len(ends):
        raise ReliaMatchError(f"images={settings.images} leaves one of the {settings.rounds} rounds without a step.")
    return ends


class Supervisor:
    """With a `folder`, checkpoints are kept there under the run's identity, so changed settings never find them."""

    def __init__(
        self,
        trainer: Trainer,
        folder: str | Path | None,
        time_limit: float | None,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.trainer, self.on_progress = trainer, on_progress
        self.ends = round_ends(trainer.total_steps, trainer.settings)
        self.deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self.mark = self.saved_at = time.monotonic()
        self.history = History(LabeledSet.of(trainer.data))
        self.built = False
        self.checkpoint = self.first_round = None
        if folder is not None:
            folder, settings, fingerprint = Path(folder), trainer.settings, trainer.data.fingerprint
            self.checkpoint = folder / f"{settings.run_id(fingerprint)}.safetensors"
            self.first_round = first_round_path(folder, settings, fingerprint)
            if saved := intact_checkpoint(self.checkpoint) or intact_checkpoint(self.first_round):
                trainer.load(saved["trainer"])
                self.history = History.from_tree(saved["history"])

    def train_round(self) -> Classifier:
        """Train the rest of this round, and return its model. The last round gets all that is left of the budget."""
        history, reason = self.history, self._why_last()
        steps = range(self.ends[len(history.rounds)], self.ends[-1 if reason else len(history.rounds) + 1])
        self._train(Span(steps, steps if self.trainer.settings.restart else range(self.ends[-1])))
        history.stopped = reason
        return self.trainer.settled_model(history.labeled)

    def end_round(
        self, model: Classifier, evidence: Evidence | None = None, selection: Selection | None = None
    ) -> Round:
        history, images = self.history, self.trainer.step * self.trainer.images_per_step
        error = history.curve[-1]["validation_error"]
        finished = Round(len(history.rounds) + 1, len(history.labeled.ids), images, error, selection, evidence)
        history.add(finished, model.state_dict())
        self._charge("selection")
        return finished

    def _why_last(self) -> StopReason | None:
        settings, data, history = self.trainer.settings, self.trainer.data, self.history
        if len(history.rounds) + 1 == settings.rounds:
            return "last round"
        if not len(data.pool_ids) or (settings.permanent and len(history.labeled.ids) == len(data.images)):
            return "pool empty"
        previous = history.rounds[-1].selection if history.rounds else None
        return "nobody survived" if settings.restart and previous and not previous.admitted.any() else None

    def _train(self, span: Span) -> None:
        trainer, history = self.trainer, self.history
        if not self.built and trainer.step < span.steps.stop:
            trainer.build(history.labeled)
            self.built = True
            self._charge("compiling")
        every = math.ceil(trainer.total_steps / trainer.settings.curve_points)
        with _held_signals() as signals:
            for _ in trainer.train(history.labeled, span, every):
                finished, scalars = trainer.step == span.steps.stop, {}
                if finished or (trainer.step % every == 0 and span.steps.stop - trainer.step > every / 2):
                    scalars = self._add_curve_point()
                if finished and not history.rounds and trainer.settings.rounds > 1:
                    self._save(self.first_round)
                self._report(scalars)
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
            self._train(span)

    def _charge(self, activity: str) -> None:
        """Count the time since the last charge as spent on `activity`."""
        self.trainer.runtime.synchronize()
        before, self.mark = self.mark, time.monotonic()
        self.history.seconds[activity] = self.history.seconds.get(activity, 0.0) + self.mark - before

    def _add_curve_point(self) -> dict[str, float]:
        trainer, history = self.trainer, self.history
        self._charge("steps")
        loss, validation = trainer.mean_loss(), trainer.data.validation
        error = trainer.settled_model(history.labeled).error(*validation) if validation else None
        self._charge("validation")
        history.curve.append(
            {
                "round": len(history.rounds) + 1,
                "images": trainer.step * trainer.images_per_step,
                "seconds": sum(history.seconds.values()),
                "loss": loss,
                "validation_error": error,
            }
        )
        share = (len(history.labeled.ids) - history.labeled.given) / max(1, len(trainer.data.pool_ids))
        scalars = {"loss": loss, "validation_error": error, "pool_share": None if trainer.method.views else share}
        scalars |= {name: value.item() for name, value in trainer.method.logged.items()}
        return {name: value for name, value in scalars.items() if value is not None}

    def _report(self, scalars: dict[str, float]) -> None:
        if self.on_progress:
            trainer, history = self.trainer, self.history
            images, total = (steps * trainer.images_per_step for steps in (trainer.step, trainer.total_steps))
            error = history.curve[-1]["validation_error"] if history.curve else None
            self.on_progress(Progress(len(history.rounds) + 1, images, total, error, scalars))

    def _save(self, path: Path | None) -> None:
        if path is not None:
            self._charge("steps")
            self.trainer.check_loss()  # a diverged model never replaces a sound checkpoint
            save_tree(path, {"trainer": self.trainer.state(), "history": self.history.to_tree()}, *FORMAT)
            self._charge("checkpoints")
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
