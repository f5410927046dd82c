from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from reliamatch.benchmarks.photos import accuracy, draws, search
from reliamatch.benchmarks.photos.common import OUT
from reliamatch.benchmarks.photos.sets import PhotoSet, tile_numbers
from reliamatch.fewlabels.heads import SETTINGS

TRUTH = np.arange(300) % 5
PHOTOS = PhotoSet([], (6 * np.eye(16)[TRUTH] + np.random.default_rng(0).normal(size=(300, 16))).astype("f4"), TRUTH)


@pytest.mark.parametrize(
    ("kind", "labels", "pool"),
    [
        (draws.plain, [10] * 5, [50] * 5),
        (draws.long_tail, [10] * 5, [50, 28, 13, 6, 3]),
        (draws.unknown_classes, [10] * 4, [50] * 4 + [60]),
        (draws.small_pool, [10] * 5, [10] * 5),
    ],
)
def test_a_draw_has_the_labels_and_the_pool_that_it_names(kind, labels, pool):
    draw = kind(PHOTOS, 10, 0)
    given = draw.labels >= 0
    assert (np.bincount(draw.labels[given]).tolist(), np.bincount(draw.truth[~given]).tolist()) == (labels, pool)
    assert draw.errors(draw.truth) == {"error": 0, "balanced_error": 0}


def test_exposures_of_one_tile_share_a_number(tmp_path):
    names = ["exp1_num_10", "exp2_num_30", "exp1_num_50", "exp2_num_9000"]
    assert tile_numbers([tmp_path / f"{9 - n:04}-{name}.jpg" for n, name in enumerate(names)]).tolist() == [0, 0, 1, 2]


def test_a_rival_is_tuned_without_the_set_that_it_is_scored_on(tmp_path):
    rows = [
        {"set": name, "labels": 3, "method": rival, "settings": str(method.keywords), "error": 100 * (place != best)}
        for name, best in [("blood", 1), ("steel", 2)]
        for rival, methods in accuracy.RIVALS.items()
        for place, method in enumerate(methods)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "tuning.csv")
    assert dict(accuracy._tuned(tmp_path, "blood", 3)) == {name: tried[2] for name, tried in accuracy.RIVALS.items()}


def test_a_hard_case_is_recorded_with_its_claims(tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "load", lambda name, data: PHOTOS)
    monkeypatch.setattr(accuracy, "SEEDS", [0])
    accuracy.hard_cases(["made up"], tmp_path, tmp_path)
    ours = pd.read_csv(tmp_path / "hard_cases.csv").query("method == 'reliamatch' and labels == 10")
    assert len(ours) == 4 and (ours["error"] < 2).all() and (ours["accepted_right"] > ours["pool"] / 3).all()


def test_the_shipped_settings_are_those_that_the_recorded_search_chooses():
    assert search.best_settings(Path(__file__).parents[1] / OUT) == SETTINGS


def test_the_learners_settings_are_chosen_without_the_set_that_they_are_scored_on(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TRIALS", 8)
    monkeypatch.setattr(search, "SEEDS", [0])
    monkeypatch.setattr(search, "load", lambda name, data: PHOTOS)
    search.search(["first"], tmp_path, tmp_path)
    alone, table = search.best_settings(tmp_path), pd.read_csv(tmp_path / "search.csv")
    pd.concat([table, table.assign(set="second", loss=-9 * table["loss"])]).to_csv(tmp_path / "search.csv")
    assert search.best_settings(tmp_path, without="second") == alone != search.best_settings(tmp_path)
