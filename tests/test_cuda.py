"""The fast path. These skip without a GPU."""

from dataclasses import replace

import pytest
import torch

import reliamatch
from reliamatch import Runtime, augment, recipe
from reliamatch.engine import supervisor
from reliamatch.engine.storage import load_tree
from reliamatch.engine.trainer import Trainer
from reliamatch.errors import TimeLimit
from reliamatch.recipes import method_class

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def started(data, settings, runtime):
    trainer = Trainer(data, settings, method_class(settings.method), runtime)
    return trainer, trainer.bare_steps(pause_every=4)


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "adamw"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_replayed_step_moves_the_weights_as_the_eager_step_does(digits, optimizer, compiled):
    rate = 1e-3 if optimizer == "adamw" else 0.05
    settings = recipe("supervised", images=64 * 8, optimizer=optimizer, learning_rate=rate, muon_rate=0.1, ema=0.5)
    moves = []
    for fast in (False, True):
        runtime = Runtime.detect(half_precision=False, compile=compiled and fast, graphs=fast)
        trainer, blocks = started(digits.data, settings, runtime)
        before = torch.cat([p.detach().flatten() for p in trainer.average.parameters()])
        list(blocks)
        moves.append(torch.cat([p.flatten() for p in trainer.average.parameters()]) - before)
    assert trainer.take_step.graph is not None
    assert trainer.take_step.compiled == compiled
    assert (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()


@pytest.mark.parametrize("method", reliamatch.methods())
def test_every_method_is_replayed_and_never_waits_for_the_device(digits, method):
    data = replace(digits.data, labels=digits.true_labels) if method == "all-labels" else digits.data
    trainer, blocks = started(data, recipe(method, operations=2), Runtime.detect(compile=False))
    next(blocks)
    torch.cuda.set_sync_debug_mode("error")
    try:
        next(blocks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.take_step.graph is not None
    assert 0 < trainer.mean_loss() < float("inf")


def test_one_graph_serves_every_round_and_learns(digits):
    loop = reliamatch.Loop(digits.data, recipe())
    graphs = {id(loop.trainer.take_step.graph) for _ in loop}
    assert len(graphs) == 1
    assert loop.trainer.take_step.compiled
    assert len(loop.history.rounds) > 2
    assert loop.finish().error(*digits.data.validation) < loop.history.rounds[0].validation_error


@pytest.mark.parametrize("backbone", ["laptop_cnn", "sprint_cnn"])
def test_a_whitening_network_is_replayed_and_learns(digits, backbone):
    doubled = digits.data.images.repeat_interleave(2, 2).repeat_interleave(2, 3)
    larger = replace(digits.data, images=doubled, validation=None)
    settings = recipe("supervised", backbone=backbone, images=6400, batch_size=64)
    loop = reliamatch.Loop(larger, settings, runtime=Runtime.detect(compile=False))
    assert loop.finish().error(larger.images[larger.labeled_ids], larger.labels[larger.labeled_ids]) < 10
    assert loop.trainer.take_step.graph is not None


def test_a_paused_run_resumes_and_its_model_reloads(digits, tmp_path):
    settings, runtime = recipe("reliamatch-plus"), Runtime.detect(compile=False)
    with pytest.raises(TimeLimit):
        reliamatch.run(settings, tmp_path, data=digits, runtime=runtime, time_limit=0)
    (checkpoint,) = set(tmp_path.glob("demo/checkpoints/*.safetensors")) - set(tmp_path.rglob("*.first-round.*"))
    paused_at, seen = load_tree(checkpoint, *supervisor.FORMAT)["trainer"]["step"], []
    record = reliamatch.run(settings, tmp_path, data=digits, runtime=runtime, on_progress=seen.append)
    assert seen[0].images > paused_at * settings.batch_size > 0  # a fresh start would report that step again
    (saved,) = tmp_path.glob("demo/models/*")
    assert reliamatch.load_model(saved).error(*digits.test) == record.test_error < 20


@pytest.mark.parametrize("operation", augment.GEOMETRY + augment.COLOUR)
def test_augmentation_is_the_same_on_the_gpu(operation):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(30, 220, (16, 3, 32, 32), dtype=torch.uint8, generator=generator)
    strengths = 2 * torch.rand(16, 1, 1, 1, generator=generator) - 1
    difference = operation(images.cuda(), strengths.cuda()).cpu().int() - operation(images, strengths).int()
    assert (difference.abs() > 1).float().mean() < 1e-3


def test_a_loss_that_waits_for_the_gpu_still_trains(digits, monkeypatch):
    plain = reliamatch.Method.loss
    monkeypatch.setattr(reliamatch.Method, "loss", lambda self, net, b: plain(self, net, b) * b.weight.mean().item())
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        model = reliamatch.Loop(
            digits.data, recipe("supervised", images=6400), runtime=Runtime.detect(compile=False)
        ).finish()
    assert model.error(*digits.data.validation) < 40
