"""Ways to take a training step, augmentation included. Each gives an endless iterator of images trained."""

import os
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from reliamatch import augment
from reliamatch.backbones import create_backbone
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.trainer import Span, Trainer
from reliamatch.recipes import method_class
from reliamatch.runtime import Runtime


def engine(data: TrainingData, settings: Settings, runtime: Runtime) -> Iterator[int]:
    """This package's trainer. With compiling and graphs off, it is also the well-tuned eager baseline."""
    trainer, labeled = Trainer(data, settings, method_class(settings.method), runtime), LabeledSet.of(data)
    trainer.build(labeled)
    steps, before = range(trainer.total_steps), 0
    for _ in trainer.train(labeled, Span(steps, steps), len(steps)):
        yield (trainer.step - before) * trainer.images_per_step
        before = trainer.step


class PillowImages(Dataset):
    """The same augmentation as `augment.view`, one PIL image at a time."""

    def __init__(self, data: TrainingData, settings: Settings) -> None:
        self.images, self.labels = data.images.permute(0, 2, 3, 1).contiguous().numpy(), data.labels.tolist()
        side = self.images.shape[1]
        self.hole = round(settings.cutout * side)
        self.crop = transforms.RandomCrop(side, round(settings.shift * side), padding_mode="reflect")
        self.flip = transforms.RandomHorizontalFlip()
        self.policy = transforms.RandAugment(settings.operations, fill=augment.GREY)
        self.finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
        self.top_magnitude = round(settings.magnitude * (self.policy.num_magnitude_bins - 1))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        self.policy.magnitude = random.randint(0, self.top_magnitude)
        image = self.policy(self.flip(self.crop(Image.fromarray(self.images[index]))))
        left, top = (random.randrange(side) - self.hole // 2 for side in image.size)
        image.paste((augment.GREY,) * 3, (left, top, left + self.hole, top + self.hole))
        return self.finish(image), self.labels[index]


def loader(images: Dataset, batch_size: int, workers: int, runtime: Runtime) -> Iterator[Any]:
    sampler = RandomSampler(range(len(images)), num_samples=2**40)  # type: ignore[arg-type]
    pinned = runtime.device.type == "cuda"
    return iter(DataLoader(images, batch_size, sampler=sampler, num_workers=workers, pin_memory=pinned))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def dataloader(data: TrainingData, settings: Settings, runtime: Runtime) -> Iterator[int]:
    """This field's usual pipeline: PIL transforms in DataLoader workers on every core, float32, eager."""
    model = create_backbone(settings.backbone, data.images.shape[1:], len(data.classes), False, 0).to(runtime.device)
    optimizer = torch.optim.SGD(
        model.parameters(), settings.learning_rate, settings.momentum, weight_decay=settings.weight_decay, nesterov=True
    )
    for images, labels in loader(PillowImages(data, settings), settings.batch_size, cores(), runtime):
        optimizer.zero_grad()
        logits = model(images.to(runtime.device, non_blocking=True))
        F.cross_entropy(logits, labels.to(runtime.device, non_blocking=True)).backward()
        optimizer.step()
        yield len(images)
