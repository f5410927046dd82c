"""Ways to take a training step, augmentation included. Each gives an endless iterator of images trained."""

import os
import random
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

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
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.trainer import Trainer
from reliamatch.recipes import method_class


def engine(data: TrainingData, settings: Settings, runtime: Runtime) -> Iterator[int]:
    """This package's trainer. With compiling and graphs off, it is also the well-tuned eager baseline."""
    yield from Trainer(data, settings, method_class(settings.method), runtime).bare_steps()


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def dataloader(data: TrainingData, settings: Settings, runtime: Runtime) -> Iterator[int]:
    """This field's usual pipeline: PIL transforms in DataLoader workers on every core, float32, eager."""
    model = create_backbone(settings.backbone, data.images.shape[1:], len(data.classes), False, 0).to(runtime.device)
    optimizer = torch.optim.SGD(
        model.parameters(), settings.learning_rate, settings.momentum, weight_decay=settings.weight_decay, nesterov=True
    )
    dataset, pinned = PillowImages(data, settings), runtime.device.type == "cuda"
    sampler = RandomSampler(dataset, num_samples=2**40)
    for images, labels in DataLoader(
        dataset, settings.batch_size, sampler=sampler, num_workers=cores(), pin_memory=pinned
    ):
        optimizer.zero_grad()
        logits = model(images.to(runtime.device, non_blocking=True))
        F.cross_entropy(logits, labels.to(runtime.device, non_blocking=True)).backward()
        optimizer.step()
        yield len(images)


def usb(root: Path, settings: Settings, runtime: Runtime) -> Iterator[int]:
    """Microsoft's USB (`pip install semilearn`): its own FixMatch, WRN-28-2, loaders and hooks, in mixed precision."""
    for logger in ("aim", "wandb"):  # it imports both tracking services even when, as here, neither is used
        sys.modules.setdefault(logger, module_from_spec(ModuleSpec(logger, None)))
    import semilearn

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "cifar10").symlink_to(root.resolve())
        config = semilearn.get_config(
            {
                "algorithm": "fixmatch",
                "net": "wrn_28_2",
                "data_dir": scratch,
                "save_dir": scratch,
                "num_labels": settings.labels,
                "batch_size": settings.batch_size,
                "uratio": settings.unlabeled_batch // settings.batch_size,
                "num_train_iter": 5000,
                "num_workers": max(1, cores() // 2),  # it gives the unlabeled loader twice this many
                "amp": True,
                "gpu": runtime.device.index,
                "distributed": False,
            }
        )
        algorithm = semilearn.get_algorithm(config, semilearn.get_net_builder(config.net, False), None, None)
    algorithm.model.to(runtime.device).train()
    algorithm.num_eval_iter = algorithm.num_log_iter = 0  # time steps alone
    algorithm.call_hook("before_run")
    for labeled, unlabeled in zip(algorithm.loader_dict["train_lb"], algorithm.loader_dict["train_ulb"], strict=False):
        algorithm.call_hook("before_train_step")
        algorithm.out_dict, algorithm.log_dict = algorithm.train_step(**algorithm.process_batch(**labeled, **unlabeled))
        algorithm.call_hook("after_train_step")
        algorithm.it += 1
        yield settings.batch_size + 2 * settings.unlabeled_batch
