"""Holds a model, its optimizer and the images on one device, and trains them a block of steps at a time."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from reliamatch import augment
from reliamatch.config import Settings, View
from reliamatch.data.training import TrainingData
from reliamatch.engine.batches import Epochs, Feed, LabeledSet, feeds
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.optimizers import Optimizer, rate_factor
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.step import Step
from reliamatch.errors import Diverged, ReliaMatchError
from reliamatch.method import Method, Network

# Input values augmented at once: enough to hide a GPU's launch costs, few enough for a CPU's cache.
BLOCK_VALUES = {"cuda": 2**25, "mps": 2**23, "cpu": 2**21}
MAX_BLOCK_STEPS = 64
SCORED_VALUES = 3072 * 4096
CALIBRATION_IMAGES = 1024


class Span(NamedTuple):
    """Steps are numbered over the whole run. A round trains `steps`, within the learning-rate `schedule`."""

    steps: range
    schedule: range


def images_per_step(settings: Settings, method: type[Method]) -> int:
    return settings.batch_size + len(method.views) * settings.unlabeled_batch


class Trainer:
    def __init__(self, data: TrainingData, settings: Settings, method: type[Method], runtime: Runtime) -> None:
        if method.views and not (len(data.pool_ids) and settings.unlabeled_batch):
            raise ReliaMatchError(f"{settings.method} needs unlabeled images, and an unlabeled_batch above 0.")
        self.data, self.settings, self.runtime, self.method_class = data, settings, runtime, method
        self.images, self.pool_ids = data.images.to(runtime.device), data.pool_ids.to(runtime.device)
        self.images_per_step = images_per_step(settings, method)
        self.total_steps = settings.images // self.images_per_step

        model, method_module = self._fresh(1)
        self._check_shape(model)
        self.model, self.method = model.place(runtime), method_module.to(runtime.device)
        self.average = copy.deepcopy(self.model).requires_grad_(False) if settings.ema else None
        parameters: list[Tensor] = [*self.model.parameters(), *self.method.parameters()]
        head = self._head() if settings.head_rate != 1 or settings.relative_rate else []
        self.optimizer = Optimizer([p for p in parameters if p.requires_grad], settings, runtime, head)
        self.take_step = Step(Network(self.model, self.average), self.method, self.optimizer, runtime)
        self.step = 0  # the number of the next step
        self.loss_steps = 0  # steps since `mean_loss` was last read

    def _fresh(self, round_number: int) -> tuple[Classifier, Method]:
        settings, data = self.settings, self.data
        with self.runtime.seeded(settings.seed, "weights", round_number):
            design = settings.backbone, data.images.shape[1:], data.classes, settings.pretrained, settings.dropout
            model = Classifier(*design, mirror=settings.test_view == "mirror" and settings.flip)
            model.scale_like(data.images[data.labeled_ids], settings.pretrained)
            return model, self.method_class(settings, data, model)

    def _head(self) -> list[Tensor]:
        found = self.model.backbone.get_classifier()  # distilled networks have two
        return [weight for layer in (found if isinstance(found, tuple) else [found]) for weight in layer.parameters()]

    def _check_shape(self, model: Classifier) -> None:
        try:
            model.embed(self.data.images[:2])
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ReliaMatchError(f"{model.name} cannot take inputs of shape {model.shape}: {error}") from error

    def restart(self, round_number: int) -> None:
        """Start again from fresh weights, in place, so that the compiled step stays valid."""
        model, method = self._fresh(round_number)
        for target in filter(None, (self.model, self.average)):
            target.load_state_dict(model.state_dict())
        self.method.load_state_dict(method.state_dict())
        self.optimizer.reset()

    def build(self, labeled: LabeledSet) -> None:
        """Compile and record the step, where the runtime asks for it, without changing any weight."""
        self.runtime.tune_process()
        if self.runtime.compile or self.runtime.graphs:
            before = copy.deepcopy(self.state())
            steps = range(1)
            with self.runtime.seeded("build"):
                block = self._block(*self._feeds(labeled, 0), Span(steps, steps), steps)
                self.take_step.build([part[0] for part in block])
            self.load(before)

    def train(self, labeled: LabeledSet, span: Span, pause_every: int) -> Iterator[None]:
        """Train to the end of `span`. Yields after each block, and one ends at each multiple of `pause_every`."""
        drawing = self._feeds(labeled, span.steps.start)
        values = self.images_per_step * self.images[0].numel()
        block_steps = min(max(1, BLOCK_VALUES[self.runtime.device.type] // values), MAX_BLOCK_STEPS)
        refresh_every = math.ceil(self.total_steps / max(1, self.method.refreshes))
        while self.step < span.steps.stop:
            pauses = [(self.step // every + 1) * every for every in (pause_every, refresh_every)]
            steps = range(self.step, min(self.step + block_steps, span.steps.stop, *pauses))
            with self.runtime.seeded(self.settings.seed, "steps", self.step):
                if self.method.refreshes and self.step % refresh_every == 0:
                    self.method.refresh(partial(self.embed, self.model), self.step / self.total_steps)
                for inputs in zip(*self._block(*drawing, span, steps), strict=True):
                    self.take_step(list(inputs))
            self.step, self.loss_steps = steps.stop, self.loss_steps + len(steps)
            yield

    def bare_steps(self, pause_every: int | None = None) -> Iterator[int]:
        """For timing: train on the given labels and do nothing else. Yields the images of each block."""
        labeled, steps, before = LabeledSet.of(self.data), range(self.total_steps), self.step
        self.build(labeled)
        for _ in self.train(labeled, Span(steps, steps), pause_every or len(steps)):
            yield (self.step - before) * self.images_per_step
            before = self.step

    def _feeds(self, labeled: LabeledSet, first_step: int) -> tuple[list[Feed], Epochs]:
        pool = Epochs(max(1, len(self.pool_ids)), self.runtime, self.settings.seed, "pool", first_step)
        return feeds(labeled, len(self.data.classes), self.settings, self.runtime, first_step), pool

    def _block(self, labeled: list[Feed], pool: Epochs, span: Span, steps: range) -> list[Tensor]:
        """The inputs of several steps, stacked in the order that `Step` takes them."""
        settings, first, count = self.settings, steps.start - span.steps.start, len(steps)
        drawn = [feed.draw(first, count, len(self.data.classes)) for feed in labeled]
        ids, y, weight = (torch.cat(parts, dim=1) for parts in zip(*drawn, strict=True))
        pool_ids = ids[:, :0]
        if self.method.views:
            chosen = pool.read(first * settings.unlabeled_batch, count * settings.unlabeled_batch)
            pool_ids = self.pool_ids[chosen].view(count, -1)

        def prepared(rows: Tensor, kind: View) -> Tensor:
            images = augment.view(self.images.index_select(0, rows.flatten()), kind, settings)
            return self.model.prepare(images).unflatten(0, rows.shape)

        done = torch.arange(steps.start, steps.stop, device=self.runtime.device) - span.schedule.start
        length = len(span.schedule)
        progress = done / length
        factor = rate_factor(progress, settings)
        # The average starts short, so that it soon forgets the random weights.
        ema_weight = (5 / (done + 5)).clamp(min=1 / max(1.0, settings.ema * length))
        rates = torch.stack([factor, factor / math.sqrt(length), ema_weight], dim=1)
        views = [prepared(pool_ids, kind) for kind in self.method.views]
        return [rates, prepared(ids, settings.view), y, weight, ids, progress, pool_ids, *views]

    def check_loss(self) -> float:
        """The sum of the recent losses. This waits for the device, so it is never called between two steps."""
        total = self.take_step.loss_sum.item()
        if not math.isfinite(total):
            raise Diverged(
                f"The loss is {total} by step {self.step} of {self.total_steps}, so training has stopped. "
                f"Try a learning_rate below {self.settings.learning_rate}."
            )
        return total

    def mean_loss(self) -> float:
        """The mean loss since the last call."""
        mean = self.check_loss() / self.loss_steps
        self.take_step.loss_sum.zero_()
        self.loss_steps = 0
        return mean

    def settled_model(self, labeled: LabeledSet) -> Classifier:
        """The model to score with and to report: the moving average if there is one.

        Averaged weights have other activations than any step had, so their BatchNorm statistics are measured anew.
        """
        if self.average is None:
            return self.model
        with self.runtime.seeded(self.settings.seed, "calibration"):
            rows = labeled.ids[torch.randperm(len(labeled.ids))[:CALIBRATION_IMAGES]].to(self.runtime.device)
            batches = self.images[rows].tensor_split(math.ceil(len(rows) / max(4, self.settings.batch_size)))
            update_bn(map(self.average.prepare, batches), self.average)
        return self.average

    def embed(self, model: Classifier, ids: Tensor, view: str) -> tuple[Tensor, Tensor]:
        """Features and probabilities of training images: "plain", "weak", or averaged with their "mirror" image."""
        outputs = []
        for rows in ids.to(self.runtime.device).split(max(1, SCORED_VALUES // self.images[0].numel())):
            images = augment.view(self.images[rows], "weak" if view == "weak" else "plain", self.settings)
            outputs.append(model.embed(images, mirror=view == "mirror" and self.settings.flip))
        return torch.cat([output[0] for output in outputs]), torch.cat([output[1] for output in outputs])

    def state(self) -> dict[str, Any]:
        """All that a resumed run needs. The tensors are the live ones."""
        modules = {"model": self.model, "average": self.average, "method": self.method}
        return {
            "modules": {name: module.state_dict() for name, module in modules.items() if module is not None},
            "tensors": [self.take_step.loss_sum, *self.optimizer.state()],
            "step": self.step,
            "loss_steps": self.loss_steps,
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, weights in state["modules"].items():
            getattr(self, name).load_state_dict(weights)
        for live, saved in zip(self.state()["tensors"], state["tensors"], strict=True):
            live.copy_(saved)
        self.step, self.loss_steps = state["step"], state["loss_steps"]
