"""Optimizers whose learning rates live on the device, so that a recorded step follows the schedule."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import Settings
from reliamatch.engine.runtime import Runtime


def rate_factor(progress: Tensor, settings: Settings) -> Tensor:
    """The share of the full learning rate at each point of the schedule."""
    decay = (1 + (math.pi * progress).cos()) / 2 if settings.schedule == "cosine" else 1 - progress
    return decay * (progress / settings.warmup).clamp(max=1) if settings.warmup else decay


class Optimizer:
    """Nesterov SGD or AdamW on every parameter, or Muon on the inner convolutions and SGD on the rest."""

    def __init__(
        self, parameters: list[Tensor], settings: Settings, runtime: Runtime, head: Collection[Tensor] = ()
    ) -> None:
        self.parameters, self.settings = parameters, settings
        self.rate, self.head_rate = (torch.zeros((), device=runtime.device) for _ in range(2))

        by_rows: dict[int, list[Tensor]] = defaultdict(list)
        rest: list[Tensor] = []
        for parameter in parameters:
            inner = settings.optimizer == "muon" and parameter.ndim == 4 and parameter.shape[1] > 3
            (by_rows[len(parameter)] if inner else rest).append(parameter)
        self.muons = [Muon(weights, settings.momentum, runtime.half_precision) for weights in by_rows.values()]

        faster = set(head)
        groups: list[dict[str, Any]] = [{"params": [parameter for parameter in rest if parameter not in faster]}]
        if faster:
            groups.append({"params": [parameter for parameter in rest if parameter in faster], "lr": self.head_rate})
        self.full_rate = settings.learning_rate
        if settings.relative_rate and (sizes := [w.detach().std() for w in groups[0]["params"] if w.ndim > 1]):
            self.full_rate = settings.relative_rate * torch.stack(sizes).nanmedian().item()
        self.head_factor = settings.head_rate * (settings.learning_rate / self.full_rate)
        self.plain: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            decay, capturable = settings.weight_decay, runtime.graphs
            self.plain = torch.optim.AdamW(groups, self.rate, weight_decay=decay, fused=True, capturable=capturable)
        else:
            self.plain = torch.optim.SGD(
                groups, self.rate, settings.momentum, weight_decay=settings.weight_decay, nesterov=True, fused=True
            )
        # One step at rate 0 makes torch allocate its state, which from here on is only changed in place.
        for parameter in rest:
            parameter.grad = torch.zeros_like(parameter)
        self.plain.step()
        self.reset()

    def state(self) -> list[Tensor]:
        plain = [tensor for state in self.plain.state.values() for _, tensor in sorted(state.items())]
        return plain + [muon.velocity for muon in self.muons]

    def reset(self) -> None:
        for tensor in self.state():
            tensor.zero_()

    def step(self, loss: Tensor, factor: Tensor, muon_factor: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        torch.mul(factor, self.full_rate, out=self.rate)
        if len(self.plain.param_groups) > 1:
            torch.mul(self.rate, self.head_factor, out=self.head_rate)
        self.plain.step()
        for muon in self.muons:
            muon.step(muon_factor * self.settings.muon_rate)


class Muon:
    """Keller Jordan's Muon, for convolutions with equally many filters, as one zero-padded stack of matrices.

    Each matrix is held at the norm of its orthogonal update. The rate is thus a relative step, and takes the place
    of weight decay. This suits weights that feed a normalization layer and are trained from scratch.
    """

    QUINTIC = 3.4445, -4.7750, 2.0315  # pushes every singular value towards 1
    ITERATIONS = 4

    def __init__(self, weights: list[Tensor], momentum: float, half_precision: bool) -> None:
        self.weights, self.momentum = weights, momentum
        self.dtype = torch.bfloat16 if half_precision else torch.float32
        self.velocity = torch.zeros_like(self._stack([weight.detach() for weight in weights]))

    @staticmethod
    def _stack(tensors: list[Tensor]) -> Tensor:
        """(tensors, filters, most inputs). The permutation is a view of channels-last memory."""
        matrices = [tensor.permute(0, 2, 3, 1).flatten(1) for tensor in tensors]
        inputs = max(matrix.shape[1] for matrix in matrices)
        return torch.stack([m if m.shape[1] == inputs else F.pad(m, (0, inputs - m.shape[1])) for m in matrices])

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        gradients = self._stack([torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights])
        self.velocity.lerp_(gradients, 1 - self.momentum)
        gradients.lerp_(self.velocity, self.momentum)  # Nesterov's look-ahead
        update = gradients.div_(_norms(gradients)).to(self.dtype)
        a, b, c = self.QUINTIC
        for _ in range(self.ITERATIONS):
            gram = update @ update.mT
            update = torch.baddbmm(update, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), update, beta=a)
        stack = self._stack(self.weights)
        stack.mul_(math.sqrt(stack.shape[1]) / _norms(stack)).addcmul_(update.float(), rate, value=-1)
        filters = [weight.permute(0, 2, 3, 1) for weight in self.weights]
        new = [matrix[:, : old[0].numel()].reshape(old.shape) for matrix, old in zip(stack, filters, strict=True)]
        torch._foreach_copy_(filters, [matrix.contiguous() for matrix in new])


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-12
