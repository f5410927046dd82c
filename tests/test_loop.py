from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reliamatch
from reliamatch import Loop, ReliaMatchError, Runtime, TrainingData, recipe
from reliamatch.data.training import Labeled
from reliamatch.engine import step
from reliamatch.engine.supervisor import round_ends
from reliamatch.errors import Diverged

QUICK = {"images": 12_000, "rounds": 3, "tau0": 0.8}


def same_weights(first, second):
    return all(a.equal(b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True))


def test_the_demo_learns_and_beats_its_control(digits, cpu):
    ours, control = (Loop(digits.data, recipe(method), runtime=cpu).finish() for method in ("reliamatch", "supervised"))
    assert ours.error(*digits.data.validation) < min(20, control.error(*digits.data.validation))


def test_no_unlabeled_data_equals_supervised_training(digits, cpu):
    data, ids = digits.data, digits.data.labeled_ids
    loop = Loop(TrainingData(data.images[ids], data.labels[ids], data.classes), recipe(**QUICK), runtime=cpu)
    control = Loop(data, recipe("supervised", images=QUICK["images"]), runtime=cpu)
    assert same_weights(loop.finish(), control.finish())
    assert loop.history.stopped == "pool empty"


@pytest.mark.parametrize("method", ["reliamatch", "reliamatch-plus"])
def test_hidden_labels_and_test_labels_change_no_weight(digits, cpu, tmp_path, method):
    hidden = digits.true_labels.clone()
    hidden[digits.data.pool_ids] = hidden[digits.data.pool_ids].roll(1)
    scrambled = replace(digits, true_labels=hidden, test=Labeled(digits.test.images, digits.test.labels.roll(1)))
    honest, other = (
        reliamatch.run(recipe(method, **QUICK), tmp_path, data=b, runtime=cpu) for b in (digits, scrambled)
    )
    assert same_weights(*(reliamatch.load_model(path, cpu) for path in tmp_path.glob("demo/models/*")))
    assert other.test_error > 70 > honest.test_error
    assert other.rounds[0].stages[-1].precision < 30 < honest.rounds[0].stages[-1].precision


def test_eqs11_and_12_transfer_is_permanent_and_is_trained_on(digits, cpu):
    loop = Loop(digits.data, recipe(**QUICK), runtime=cpu)
    first, second, third = loop
    moved = first.selection.ids[first.selection.admitted]
    assert len(moved) > 0
    assert second.labeled == 30 + len(moved)
    assert set(second.selection.ids.tolist()) == set(first.selection.ids.tolist()) - set(moved.tolist())
    assert loop.history.labeled.labels[30 : second.labeled].equal(first.selection.labels[first.selection.admitted])
    assert third.labeled == second.labeled + second.selection.admitted.sum()
    assert (third.selection, loop.history.stopped) == (None, "last round")


def test_eq13_is_weighted_cross_entropy(digits):
    logits = torch.tensor([[0.5, 0.5], [0.2, 0.8]]).log()
    batch = reliamatch.Batch(logits, torch.eye(2), torch.tensor([1.5, 0.5]), None, None, None, ())
    loss = reliamatch.Method(recipe(), digits.data, None).loss(lambda x: x, batch)
    assert loss.item() == pytest.approx((1.5 * 0.693147 + 0.5 * 0.223144) / 2, rel=1e-5)


@pytest.mark.parametrize("restart", [True, False])
def test_each_round_starts_fresh_only_if_asked(digits, cpu, restart):
    loop = Loop(digits.data, recipe(restart=restart, **QUICK), runtime=cpu)
    next(iter(loop))
    assert (loop.trainer.model.error(*digits.data.validation) > 60) == restart
    assert all(not state.any() for state in loop.trainer.optimizer.state()) == restart


def test_pseudo_labels_can_be_drawn_anew(digits, cpu):
    rounds = list(Loop(digits.data, recipe("reliamatch-plus", **QUICK), runtime=cpu))
    assert rounds[1].selection.ids.equal(digits.data.pool_ids)
    assert rounds[2].labeled == 30 + rounds[1].selection.admitted.sum()


@pytest.mark.parametrize(
    ("changes", "reason", "rounds", "images"),
    [
        ({"tau0": 1}, "nobody survived", 2, 12_000),
        ({"threshold": "printed", "rounds": 4}, "nobody survived", 3, 12_000),
        ({"feature_filter": False, "pseudo_label_filter": False}, "pool empty", 2, 12_000),
    ],
)
def test_a_run_that_stops_selecting_still_spends_its_budget(digits, cpu, changes, reason, rounds, images):
    loop = Loop(digits.data, recipe(**QUICK | changes, first_round=1, last_round=1), runtime=cpu)
    assert (len(list(loop)), loop.history.stopped) == (rounds, reason)
    assert loop.history.rounds[-1].images_trained == pytest.approx(images, abs=64)


def test_the_best_round_on_validation_is_returned(digits, cpu):
    loop = Loop(digits.data, recipe(**QUICK, last_round=0.02), runtime=cpu)
    error = loop.finish().error(*digits.data.validation)
    errors = [past.validation_error for past in loop.history.rounds]
    assert error == min(errors) < errors[-1]


def test_a_loss_that_is_not_finite_stops_the_run(digits, cpu):
    with pytest.raises(Diverged, match="learning_rate"):
        Loop(digits.data, recipe(**QUICK, learning_rate=1e30), runtime=cpu).finish()


def test_a_broken_compiler_is_reported_and_changes_nothing(digits, cpu, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(
        step, "compile_forward", lambda: torch.compile(reliamatch.Classifier.forward, backend=no_compiler)
    )
    settings = recipe("supervised", images=640)
    with pytest.warns(UserWarning, match="Training uncompiled"):
        model = Loop(digits.data, settings, runtime=Runtime.detect("cpu", compile=True)).finish()
    assert same_weights(model, Loop(digits.data, settings, runtime=cpu).finish())


def test_fit_on_arrays_leaves_the_callers_generator_alone(digits):
    before = torch.get_rng_state()
    names = list("abcdefghij")
    images, labels = digits.data.images[:, 0].numpy(), digits.data.labels.numpy()
    model, history = reliamatch.fit(images, labels, classes=names, budget="demo", device="cpu", **QUICK)
    predicted = torch.tensor([names.index(name) for name in model.predict(digits.data.validation.images)])
    assert (predicted == digits.data.validation.labels).float().mean() > 0.6
    assert history.best_round == 3
    assert torch.get_rng_state().equal(before)


@given(st.integers(1000, 10**7), st.integers(1, 12), st.floats(0.1, 5), st.floats(0.1, 5))
def test_rounds_share_out_exactly_the_budget(steps, rounds, first, last):
    ends = round_ends(steps, recipe(rounds=rounds, first_round=first, last_round=last))
    assert (len(ends), ends[0], ends[-1]) == (rounds + 1, 0, steps)
    assert ends == sorted(set(ends))


def test_a_budget_too_small_for_its_rounds_is_refused(digits):
    with pytest.raises(ReliaMatchError, match="without a step"):
        Loop(digits.data, recipe(images=100))
