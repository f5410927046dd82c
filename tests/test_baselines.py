"""The contract that every method keeps, its control, and the example in the docs."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import reliamatch
from reliamatch import Batch, Method, ReliaMatchError, Runtime, TimeLimit, TrainingData, recipe
from reliamatch.controls import augmentation, control
from reliamatch.engine.trainer import Trainer, images_per_step
from reliamatch.experiments.run import model_path
from reliamatch.recipes import BUDGETS

METHODS = {name: cls for name, cls in reliamatch.methods().items() if cls.__module__.startswith("reliamatch.")}
DOCS = Path(__file__).parents[1] / "docs"
aten = torch.ops.aten


def brief(name):
    rounds = recipe(name).rounds if recipe(name).restart else 1
    return recipe(name, images=5200 * rounds, curve_points=3)


def trained(settings, benchmark, runtime, out, **options):
    record = reliamatch.run(settings, out, data=benchmark, runtime=runtime, **options)
    return record, reliamatch.load_model(model_path(out, settings, record.id), runtime).state_dict()


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module", params=METHODS)
def straight(request, digits, cpu, tmp_path_factory):
    """The record and weights of one uninterrupted run."""
    return trained(brief(request.param), digits, cpu, tmp_path_factory.mktemp("straight"))


def test_it_learns_within_its_budget(straight):
    record, _ = straight
    assert record.validation_error < 60  # chance is 90
    assert record.images_trained <= record.settings.images


def test_it_resumes_exactly(straight, digits, cpu, tmp_path):
    record, weights = straight
    finished, sittings = None, 0
    while finished is None:
        sittings += 1
        assert sittings < 50
        with contextlib.suppress(TimeLimit):  # this pauses after every block of steps
            finished = trained(record.settings, digits, cpu, tmp_path, time_limit=0)
    assert sittings >= 2
    assert same(weights, finished[1])
    assert [point.loss for point in finished[0].curve] == [point.loss for point in record.curve]


def test_only_all_labels_sees_hidden_labels(straight, digits, cpu, tmp_path):
    record, weights = straight
    wrong = torch.where(digits.data.labels < 0, (digits.true_labels + 1) % 10, digits.true_labels)
    altered = replace(digits, true_labels=wrong, test=digits.test._replace(labels=digits.test.labels.flip(0)))
    _, other = trained(record.settings, altered, cpu, tmp_path)
    assert same(weights, other) == (record.settings.method != "all-labels")


def test_all_labels_is_refused_where_labels_are_missing(digits, cpu):
    with pytest.raises(ReliaMatchError, match="a label for every image"):
        reliamatch.Loop(digits.data, recipe("all-labels"), runtime=cpu)


def one_step(name, data, half_precision=False, **changes):
    """A trainer late in its run, and a batch for its loss."""
    settings = recipe(name, **changes)
    data = replace(data, labels=data.labels.clamp(min=0)) if name == "all-labels" else data
    trainer = Trainer(data, settings, METHODS[name], Runtime(torch.device("cpu"), half_precision))
    trainer.method.refresh(lambda ids, view: trainer.embed(trainer.model, ids, view), 0.9)
    ids, pool_ids = data.labeled_ids[: settings.batch_size], data.pool_ids[: settings.unlabeled_batch]
    x, pool = (trainer.model.prepare(data.images[rows]) for rows in (ids, pool_ids))
    views = tuple(pool.roll(shift, -1) for shift in range(len(trainer.method.views)))
    y = torch.eye(len(data.classes))[data.labels[ids]]
    return trainer, Batch(x, y, torch.ones(len(ids)), ids, torch.tensor(0.9), pool_ids, views)


@pytest.mark.parametrize("name", METHODS)
def test_a_step_records_batch_norm_statistics_once(name, digits):
    trainer, batch = one_step(name, digits.data)
    trainer.method.loss(trainer.take_step.net, batch).backward()
    for model, passes in (trainer.model, 1), (trainer.average, 0):
        for norm in model.modules() if model else ():
            if isinstance(norm, torch.nn.BatchNorm2d):
                assert norm.track_running_stats
                assert norm.num_batches_tracked == passes
                assert norm.running_mean.any() == bool(passes)
                assert not norm._forward_hooks


def test_ladder_shortens_only_a_long_gradient_of_its_denoiser(digits):
    def gradients(**options):
        trainer, batch = one_step("ladder", digits.data, options=options)
        torch.manual_seed(0)
        trainer.method.loss(trainer.take_step.net, batch).backward()
        return trainer.method.denoiser.grad, trainer.model.backbone.head.fc.weight.grad

    (clipped, head), (full, full_head) = gradients(), gradients(clip=0)
    assert full.norm() > 1
    torch.testing.assert_close(clipped, full / full.norm())
    assert torch.equal(head, full_head)
    assert torch.equal(gradients(clip=1000)[0], full)


class Unrecordable(Exception):
    pass


class OnlyRecordable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold. The CPU plays the GPU, and the meta device plays the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if waits or op is aten.lift_fresh.default or any(tensor.is_meta for tensor in tensors):
            raise Unrecordable(op)
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def recording():
    def refuse(tensor):
        raise Unrecordable("a copy to the host")

    with pytest.MonkeyPatch.context() as patch, torch.device("meta"), OnlyRecordable():
        for name in "cpu", "numpy", "tolist":
            patch.setattr(torch.Tensor, name, refuse)
        yield


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.sum() > 0 else 0,
        lambda x: x[x > 0],
        lambda x: x.long().bincount(),
        lambda x: x.tolist(),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: x[torch.randperm(3)],
    ],
)
def test_the_stand_in_for_a_cuda_graph_catches_mistakes(mistake):
    x = torch.ones(3)
    with pytest.raises(Unrecordable), recording():
        mistake(x)


@pytest.mark.parametrize("name", METHODS)
def test_the_loss_fits_in_a_cuda_graph(name, digits):
    trainer, batch = one_step(name, digits.data, half_precision=True)
    before = [buffer.data_ptr() for buffer in trainer.method.buffers()]
    with recording():
        loss = trainer.method.loss(trainer.take_step.net, batch)
        loss.backward()
    assert [buffer.data_ptr() for buffer in trainer.method.buffers()] == before
    assert all(parameter.grad.isfinite().all() for parameter in trainer.optimizer.parameters)


@pytest.mark.parametrize("backbone", ["wrn28_2", "cnn13"])
@pytest.mark.parametrize("name", ["meta-semi", "ladder", "vat"])
def test_methods_that_reach_inside_the_network_work_on_the_papers_backbones(name, backbone):
    images = torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    data = TrainingData.from_arrays(images, [0, 1, 0, 1, -1, -1, -1, -1])
    trainer, batch = one_step(name, data, backbone=backbone, batch_size=4, unlabeled_batch=4)
    trainer.method.loss(trainer.take_step.net, batch).backward()
    assert 0 < next(trainer.model.parameters()).grad.norm() < float("inf")


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", METHODS)
def test_a_control_has_the_methods_data_network_budget_optimizer_and_augmentation(name, budget):
    settings = recipe(name, budget, "svhn", seed=3, labels=500, backbone="cnn13")
    plain = control(settings)
    assert plain.method == "supervised"
    assert (plain.dataset, plain.seed, plain.labels, plain.backbone) == ("svhn", 3, 500, "cnn13")
    assert plain.images == settings.images
    assert augmentation(plain) == augmentation(settings)
    assert plain.batch_size == images_per_step(settings, METHODS[name])
    same = {"optimizer", "learning_rate", "muon_rate", "momentum", "weight_decay", "schedule", "warmup", "ema", "mixup"}
    assert plain.model_dump(include=same) == settings.model_dump(include=same)


def test_a_control_keeps_what_the_user_set():
    chosen = {"optimizer": "adamw", "learning_rate": 0.003, "ema": 0.3, "batch_size": 48, "warmup": 0.1}
    assert control(recipe("reliamatch-plus", "cpu", **chosen)).model_dump(include=set(chosen)) == chosen


def test_an_id_cannot_be_taken_from_another_method():
    with pytest.raises(ReliaMatchError, match="belongs to FixMatch"):
        type("Mine", (Method,), {"id": "fixmatch"})
    assert reliamatch.methods()["fixmatch"] is METHODS["fixmatch"]


@pytest.mark.parametrize("budget", BUDGETS)
def test_rows_share_controls(budget):
    assert control(recipe("reliamatch", budget)) == recipe("supervised", budget)
    assert control(recipe("vat", budget)) == control(recipe("pi-model", budget)) != control(recipe("ict", budget))


def test_augmentation_names_the_strongest_view_and_mixup():
    assert augmentation(recipe("fixmatch", "paper", operations=2, cutout=0.5)) == "crop, flip, 2 random ops, Cutout"
    assert augmentation(recipe("mixmatch", "paper", "svhn")) == "crop, mixup 0.75"
    assert augmentation(recipe("supervised", view="plain", mixup=0)) == "none"


def test_the_docs_list_every_baseline():
    page = (DOCS / "baselines.md").read_text(encoding="utf-8")
    assert [name for name in METHODS if not name.startswith("reliamatch") and f"`{name}`" not in page] == []


def test_the_example_of_an_own_method_runs_and_beats_its_control(tmp_path, monkeypatch):
    code = "".join(re.findall(r"```python\n(.*?)```", (DOCS / "own-method.md").read_text(encoding="utf-8"), re.S))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BUDGETS["demo"], "images", 32_000)
    monkeypatch.setattr(Method, "registry", dict(Method.registry))
    names = {"__name__": "__main__"}
    exec(code, names)
    assert names["mine"].settings.custom_method.startswith("MovingThreshold:")
    assert names["mine"].validation_error < names["labeled_only"].validation_error
