import pytest

from reliamatch import ReliaMatchError, Settings, recipe
from reliamatch.engine.supervisor import round_ends
from reliamatch.recipes import BUDGETS


@pytest.mark.parametrize("off", ["false", "False", "0", "no", 0, False])
def test_every_way_of_saying_no_switches_a_filter_off(off):
    assert recipe(feature_filter=off).feature_filter is False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feature_fliter": False}, "Did you mean 'feature_filter'"),
        ({"feature_filter": "flase"}, "valid boolean"),
        ({"method": "relimatch"}, "Did you mean 'reliamatch'"),
        ({"budget": "CPU"}, "Did you mean 'cpu'"),
        ({"dataset": "cifar-10"}, "Did you mean 'cifar10'"),
        ({"threshold": "caped"}, "Did you mean 'capped'"),
        ({"method": "fixmatch", "options": {"treshold": 1}}, "Did you mean 'threshold'"),
        ({"alpha": 2}, "alpha=2"),
        ({"learning_rate": float("nan")}, "finite"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ReliaMatchError, match=message):
        recipe(**changes)


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_control_differs_only_in_having_one_round(budget):
    ours, control = (recipe(method, budget).model_dump() for method in ("reliamatch", "supervised"))
    assert {name for name in ours if ours[name] != control[name]} <= {"method", "rounds", "first_round", "last_round"}


def test_digits_and_house_numbers_are_never_flipped():
    assert [recipe(budget="paper", dataset=name).flip for name in ("cifar10", "svhn", "digits")] == [True, False, False]


@pytest.mark.parametrize(("dataset", "pixels"), [("cifar10", 4), ("svhn", 2), ("cifar100", 4)])
def test_the_papers_first_round_is_about_750_epochs_and_svhn_shifts_less(dataset, pixels):
    settings = recipe("reliamatch", "paper", dataset)
    assert round_ends(settings.images, settings)[1] / settings.labels == pytest.approx(750, rel=0.05)
    assert 32 * settings.shift == pixels


def test_identity_ignores_spelling_but_not_values():
    assert Settings(alpha="1", tau0="0.9").run_id("data") == Settings(tau0=0.9).run_id("data")
    others = Settings().run_id("data"), Settings().run_id("other"), Settings().run_id("data", algorithm=0)
    assert len({Settings(tau0=0.9).run_id("data"), *others}) == 4
