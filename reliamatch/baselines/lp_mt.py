"""LP-MT: Mean Teacher, plus labels that spread over a nearest-neighbour graph of the network's features.

Iscen et al., "Label Propagation for Deep Semi-Supervised Learning", CVPR 2019.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import epochs
from reliamatch.baselines.mean_teacher import MeanTeacher
from reliamatch.config import Settings
from reliamatch.data.training import UNLABELED, TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.filters import EPSILON
from reliamatch.method import Batch, Embed

SIMILARITIES = 2**25  # held at once, which bounds the memory used


class LPMT(MeanTeacher):
    id = "lp-mt"
    title = "LP-MT"
    note = "A secondary copy of Iscen et al.'s table has 10.61 ± 0.28."

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        settings = super().configure(base)
        graph = {"start": 0.5, "neighbours": 50, "power": 3, "alpha": 0.99, "iterations": 20}
        return settings.replace(options=settings.options | graph)

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        self.refreshes = epochs(self)
        self.labels = torch.nn.Buffer(data.labels.clamp(min=0))
        self.weights = torch.nn.Buffer((data.labels != UNLABELED).float())  # so the first stage is Mean Teacher

    def refresh(self, embed: Embed, progress: float) -> None:
        options, classes = self.options, len(self.data.classes)
        if progress < options["start"]:
            return
        features, _ = embed(torch.arange(len(self.labels)), "plain")
        given = self.data.labels.to(features.device)
        seeds = F.normalize((given[:, None] == torch.arange(classes, device=given.device)).float(), p=1, dim=0)
        graph = neighbour_graph(features, int(options["neighbours"]), options["power"])
        scores = F.normalize(diffuse(graph, seeds, options["alpha"], int(options["iterations"])).clamp(min=0), p=1)

        reached = scores.any(dim=1)
        certainty = reached * (1 - torch.special.entr(scores).sum(dim=1) / math.log(classes))
        certainty = torch.where(given == UNLABELED, certainty / certainty.max().clamp(min=EPSILON), 1)
        self.labels.copy_(torch.where(given == UNLABELED, scores.argmax(dim=1), given))
        self.weights.copy_(certainty * len(given) / classes / self.labels.bincount()[self.labels])

    def fit(self, labeled: Tensor, pool: Tensor, batch: Batch) -> Tensor:
        def weighted(logits: Tensor, ids: Tensor) -> Tensor:
            return (self.weights[ids] * F.cross_entropy(logits, self.labels[ids], reduction="none")).mean()

        return weighted(labeled, batch.ids) + weighted(pool, batch.pool_ids)


def neighbour_graph(features: Tensor, neighbours: int, power: float) -> Tensor:
    """The sparse, symmetric matrix D^-1/2 (A + A^T) D^-1/2, where A has each image's nearest cosines to a power."""
    features, size = F.normalize(features), len(features)
    neighbours, rows = min(neighbours, size - 1), torch.arange(size, device=features.device)
    nearest = [
        (features[chunk] @ features.T).scatter_(1, chunk[:, None], -2).topk(neighbours, sorted=False)
        for chunk in rows.split(max(1, SIMILARITIES // size))
    ]
    edges = torch.stack([rows.repeat_interleave(neighbours), torch.cat([part.indices for part in nearest]).flatten()])
    values = torch.cat([part.values for part in nearest]).flatten().clamp(min=0) ** power
    graph = torch.sparse_coo_tensor(edges, values, (size, size), check_invariants=False)
    graph = (graph + graph.t()).coalesce()
    scale = (graph @ features.new_ones(size, 1)).clamp(min=EPSILON).rsqrt()
    graph.values().mul_(scale[graph.indices(), 0].prod(dim=0))
    return graph


def diffuse(graph: Tensor, seeds: Tensor, alpha: float, iterations: int) -> Tensor:
    """Solve (I - alpha graph) scores = seeds by conjugate gradients, for all classes at once."""
    scores, residual, direction = torch.zeros_like(seeds), seeds, seeds
    tiny = torch.finfo(seeds.dtype).tiny  # a class that has converged stays where it is
    for _ in range(iterations):
        product, error = direction - alpha * (graph @ direction), residual.square().sum(dim=0)
        step = error / (direction * product).sum(dim=0).clamp(min=tiny)
        scores, residual = scores + step * direction, residual - step * product
        direction = residual + residual.square().sum(dim=0) / error.clamp(min=tiny) * direction
    return scores
