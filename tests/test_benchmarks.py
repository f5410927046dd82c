"""The speed benchmarks run and keep their rows. What they measure is not tested."""

import pandas as pd
import torch

from reliamatch import recipe
from reliamatch.benchmarks import contenders, costs, steps, suite
from reliamatch.data.training import Labeled


def test_a_comparison_gives_the_ratio_of_its_two_speeds_and_replaces_its_earlier_row(cpu, tmp_path, monkeypatch):
    images = Labeled(torch.randint(256, (64, 3, 8, 8), dtype=torch.uint8), torch.arange(64) % 2)
    monkeypatch.setattr(steps, "read_dataset", lambda *_: (images, images, ("even", "odd")))
    monkeypatch.setattr(contenders, "cores", lambda: 0)
    settings = recipe("supervised", "short", backbone="tiny_cnn", batch_size=8)
    (row,) = steps.compare("tiny", settings, cpu, tmp_path, seconds=0.001)
    assert abs(row["ratio"] * row["baseline_images_per_second"] / row["images_per_second"] - 1) < 0.2
    suite.save_rows(tmp_path / "saved.csv", [row, row | {"ratio": 7}], cpu)
    assert pd.read_csv(tmp_path / "saved.csv")[["baseline", "ratio"]].to_numpy().tolist() == [["dataloader", 7]]


def test_the_filters_cost_is_measured():
    assert set(costs.filter_cost(pool=100)) == {"seconds", "extra_memory_mib"}
